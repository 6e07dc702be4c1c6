"""Unpacking compressed zip members, which cannot be read out of order, into a scratch file."""

import shutil
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from ..format.atomic import check_space
from ..format.forms import PIECE_BYTES
from .inputs import InputFile, Region


def inflate(regions: Collection[Region], scratch: Path) -> dict[Region, Region]:
    """Write the regions to `scratch`, checking their CRCs, and say where each now lies."""
    check_space(scratch, sum(region.size for region in regions))
    offsets = {}
    with ExitStack() as stack:
        out = stack.enter_context(scratch.open("wb"))
        files = {region.file for region in regions}
        archives = {file: stack.enter_context(zipfile.ZipFile(file.path)) for file in files}
        for region in regions:
            offsets[region] = out.tell()
            with archives[region.file].open(region.member) as member:
                shutil.copyfileobj(member, out, PIECE_BYTES)
    file = InputFile.at(scratch)
    return {region: file.region(offset, region.size) for region, offset in offsets.items()}
