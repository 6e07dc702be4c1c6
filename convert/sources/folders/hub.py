"""Downloading only what a conversion needs from a model on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....format.errors import FormatError, printable
from ....format.extras import needs_extra
from ...arrays.inputs import InputFile
from .assets import Folder, assets_of, check_inside
from .huggingface import read_index
from .names import INDEX, META_SHARD, WEIGHTS_SUFFIXES, choose_weights, sibling_shards

PREFIX = "hf:/"  # pathlib drops the second slash
_ADDRESS = re.compile(r"hf://?(?P<repo>[\w.-]+(/[\w.-]+)?)/?(@(?P<revision>\S+))?")


def download(address: str) -> Path:
    """Give the weights' main file in huggingface_hub's cache, with the rest beside it."""
    parsed = _ADDRESS.fullmatch(address)
    if not parsed:
        raise FormatError(f"{address}: not a model's address; write hf://org/name[@revision]")
    with needs_extra("hub"):
        import huggingface_hub as hub
    repo, revision = parsed["repo"], parsed["revision"]

    with _explained(address):
        try:
            names = hub.list_repo_files(repo, revision=revision)
        except Exception:
            # Without the hub, what was downloaded before will do.
            config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            names = Folder(Path(config)).names()

    def fetch(name: str, revision: str | None) -> Path:
        check_inside(name, address)
        with _explained(address):
            return Path(hub.hf_hub_download(repo, name, revision=revision))

    top = [name for name in names if "/" not in name]
    main = choose_weights(address, top, lambda name: name.endswith(WEIGHTS_SUFFIXES))
    if not main:
        raise FormatError(f"{address}: it has no weights of a supported kind at its top level")
    path = fetch(main, revision)
    if INDEX.fullmatch(main):
        shards = sorted(set(read_index(InputFile.at(path))[0].values()))
    elif META_SHARD.fullmatch(main):
        shards = list(filter(META_SHARD.fullmatch, top))
    else:
        shards = sibling_shards(main)
    if missing := sorted(set(shards) - set(names)):
        raise FormatError(f"{address}: the shard {missing[0]} is missing; try another revision")
    for name in (*filter(assets_of(main).fullmatch, names), *shards):
        fetch(name, path.parent.name)  # the same commit, even if the branch moves meanwhile
    return path


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base, and vary with its HTTP client
        if isinstance(error, OSError) and error.errno:
            raise
        cause = " ".join(str(error).split())
        raise OSError(
            printable(
                f"{address}: cannot download it ({cause:.300}); check the name, the revision and "
                "the connection, and run `hf auth login` for a gated or private model"
            )
        ) from error
