"""Where a model came from: its name and commit on the hub, and its model card."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ....format.errors import FormatError
from ...source import Source
from .assets import Folder

MODEL_CARD = "README.md"
# huggingface_hub's cache writes "--" for the slash, and allows none within a name.
_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/|$)")


def add_hub_origin(source: Source, folder: Path) -> None:
    if snapshot := _SNAPSHOT.search(Path(os.path.realpath(folder)).as_posix()):
        source.hub_name = snapshot["name"].replace("--", "/")
        source.hub_revision = snapshot["commit"]


def add_model_card(source: Source, weights: Path) -> None:
    with suppress(FormatError, OSError):  # a model is whole without it
        source.model_card = Folder(weights).read(MODEL_CARD)
