"""What `inspect` reports about any source."""

import os
from typing import Any

from ... import native
from ...format.container import map_container
from ...format.header import HEADER_BYTES, VERSION
from ...native import system
from ..provenance import take_provenance
from ..source import Source
from ..sources import container, open_source
from ..steps.completeness import what_is_lacking
from ..tensors import Tensor
from .overview import overview


def describe(path: str, key: str | None = None) -> dict[str, Any]:
    """Give a report that JSON can hold. No tensor is read."""
    source = open_source(path, key, announce_download=True)
    owners: dict[Tensor, str] = {}
    tensors = []
    for name, tensor in source.tensors.items():
        owner = owners.setdefault(tensor, name)
        tensors.append(
            {
                "name": name,
                "dtype": tensor.dtype.name,
                "shape": list(tensor.shape),
                "size": tensor.nbytes,
                "transposed": tensor.transposed,
                "tied_to": None if owner == name else owner,
            }
        )
    _, provenance = take_provenance(source)
    report = {
        "path": str(source.path),
        "format": source.format,
        "size": sum(file.size for file in source.files),
        **overview(source, provenance),
        "provenance": provenance,
        "isa": native.isa(),
        "native_layout": native.native_layout(),
        "metadata": source.metadata,
        "assets": {name: len(content) for name, content in source.assets.items()},
        "left_out": source.left_out,
        "warnings": source.notices.warnings + what_is_lacking(source),
        "tensors": tensors,
    }
    if source.format == container.FORMAT:
        _add_placement(report, source)
    return report


def _add_placement(report: dict[str, Any], source: Source) -> None:
    path = source.files[0].path
    opened = map_container(path)
    header, index = opened.header, opened.index
    for tensor in report["tensors"]:
        number = index.tensors[tensor["name"]]
        expert = index.entry(number).expert
        tensor["size"], tensor["offset"] = index.spec(number).size, index.offset(number)
        tensor["expert"] = expert and expert._asdict()
    specs = map(index.spec, index.owners.tolist())
    used = HEADER_BYTES + header.index_size + sum(spec.slabs * spec.slab_bytes for spec in specs)
    report.update(
        version=VERSION,
        kind=header.kind,
        layout=header.layout,
        content_id=header.content_id.hex(),
        padding=header.file_size - used,
        extents=system.count_extents(os.fspath(path)),
    )
