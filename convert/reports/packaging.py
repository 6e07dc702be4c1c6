"""`package`: a ladder of GGUF files from one calibration, each checked and scored, with a card."""

import errno
import hashlib
import json
import math
import os
import re
import sys
import time
import tomllib
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_128

from ...format.atomic import (
    STAGED,
    Access,
    check_space,
    exchange,
    publishing,
    scratch_folder,
    stays_inside,
)
from ...format.container import StrPath
from ...format.dtypes import DTYPES
from ...format.errors import A_FEW, FormatError, counted, listed, printable, size_text
from ...format.gguf import read_header
from ...format.inputs import InputFile, limits_lifted, parse_size, read_text
from ...format.parallel import run_jobs
from ...loader.variants.copies import named_as
from ...models.tokenizers.gguf_keys import MODEL_NAME, is_phi3
from ...native import system
from ..calibration.size_search import Candidates
from ..calibration.texts import builtin_documents
from ..calibration.work import digest_of
from ..conversion import Conversion, _Output, convert_all
from ..quantizing.mixes import MIXES
from ..quantizing.options import BUILTIN, DTYPE_NAMES, SELF, checked_name
from ..source import Source
from ..sources import open_source
from ..sources.folders.hub import PREFIX as HUB
from ..steps.provenance import METADATA_KEY, encode_provenance, extend_provenance, take_provenance
from ..targets.destination import recover
from ..version import VERSION
from . import model_card
from .description import bits_per_weight
from .gguf_checks import check_gguf
from .model_card import HUB_NAME, PackagedFile, Release
from .quality import Quality, Reference, predictor, progress_bar, split

SUMS, QUALITY = "SHA256SUMS", "quality.json"
# The types that a model gets from this many weights on. Small models lose too much under 4 bits.
_LADDER = {
    0: ("q4_0", "q4_k_m", "q5_k_m", "q6_K", "q8_0"),
    2e9: ("q3_k_m", "iq4_xs", "q4_k_s"),
    12e9: ("q2_K", "iq3_m"),
    25e9: ("iq2_m", "iq3_xxs"),
}
_HUB_FILE_BYTES = 49 * 10**9  # the hub takes files of up to 50 GB
_MOST_TOKENS = 32_768  # that are scored; the standard error is then about a hundredth of KL
_LEAST_TOKENS = 16
_PASSAGE, _PASSAGES, _MOST_SHARED = 64, 400, 0.05  # characters; how many are looked for; a share
_TOOLS_FILES = (
    ".git",
    ".gitattributes",
    ".cache",
    ".DS_Store",
)  # these may lie in the folder
NOT_FOR_RELEASES = ("dtype", "size", "to", "layout", "alphas", "partial")
_FOR_CALIBRATION = ("calibrate", "imatrix", "engine", "device", "work_dir", "refine")
_PATHS_IN_METADATA = ("quantize.imatrix.file", "quantize.imatrix.dataset")  # llama-quantize's
_ADD_FORCE = "choose another folder, or add --force"


@dataclass(frozen=True)
class PackageSummary:
    """What `package` wrote or, in a dry run, would write."""

    sizes: dict[str, int]  # the bytes of each model file that was asked for, by its first part
    space: int  # the most bytes that the work takes on the folder's disk
    quality: dict[str, dict[str, Any]] = field(default_factory=dict)  # as in quality.json
    kept: list[str] = field(default_factory=list)  # the model files that an earlier run had made
    notices: list[str] = field(default_factory=list)
    seconds: float = 0


class _Rung(NamedTuple):
    """One file of the ladder, by its type or else by its size."""

    label: str
    dtype: str | None = None
    size: int | None = None

    @property
    def is_rounded(self) -> bool:
        return self.dtype is None or self.dtype in MIXES or DTYPES[self.dtype].has_blocks


_ORIGINAL = _Rung("original")


def package(
    src: StrPath,
    folder: StrPath,
    *,
    types: Iterable[str] | str = (),
    sizes: Iterable[int | str] | int | str = (),
    name: str | None = None,
    text: StrPath | None = None,
    base_model: str | None = None,
    **options: Any,
) -> PackageSummary:
    """Write a folder of GGUF files, with their scores and a model card, that is ready to upload.

    `types` and `sizes` each give a file; with neither, they suit the model's size. `text` is a
    UTF-8 file to score on, and `base_model` the model's "org/name" on the hub. `options` are those
    of `convert`. A folder from an earlier run of the same model and options is added to.

    It raises what `convert` does, and `folder` is then as it was.
    """
    if refused := [option for option in NOT_FOR_RELEASES if option in options]:
        raise TypeError(f"package() takes no {refused[0]}; it writes GGUF files by types and sizes")
    if base_model is not None and not HUB_NAME.fullmatch(base_model):
        raise ValueError(f"--base-model is a name on the hub, such as org/name, not {base_model!r}")
    asked, rungs = Conversion(src, folder, **options), _rungs(types, sizes)
    with limits_lifted(asked.no_limits):
        return _Packager(asked, options, name, text, base_model).run(rungs)


def _rungs(types: Iterable[str] | str, sizes: Iterable[int | str] | int | str) -> list[_Rung]:
    def items(given: Any) -> list[Any]:
        given = [given] if isinstance(given, str | int) else given
        parts = (item.split(",") if isinstance(item, str) else [item] for item in given)
        return [item.strip() if isinstance(item, str) else item for part in parts for item in part]

    rungs = []
    for given in items(types):
        dtype = checked_name(given, DTYPE_NAMES)
        dtype = MIXES[dtype].name if dtype in MIXES else dtype
        rungs.append(_Rung(dtype.upper(), dtype))
    limits = (parse_size(size) if isinstance(size, str) else size for size in items(sizes))
    for limit in sorted(limits, reverse=True):  # of two with one label, the smaller wins
        is_large = limit >= 1000 << 20 or not limit % (1 << 20)
        label = f"MIX_{limit >> 20}M" if is_large else f"MIX_{limit >> 10}K"
        rungs.append(_Rung(label, size=limit))
    return list({rung.label: rung for rung in rungs}.values())


class _Packager:
    """Files are made in a hidden folder, and move into the release's only when all are sound."""

    def __init__(
        self,
        asked: Conversion,
        options: Mapping[str, Any],
        name: str | None,
        text: StrPath | None,
        base_model: str | None,
    ) -> None:
        self._started, self._asked, self._options = time.perf_counter(), asked, dict(options)
        self._folder = Path(os.path.abspath(asked.dst))
        if asked.calibrate is None and asked.imatrix is None:
            self._options["calibrate"] = BUILTIN
        recover(asked.src, self._folder)
        self._earlier, self._outgoing = _earlier_package(self._folder, asked)
        self._has_own_text = text is not None
        self._text = scoring_text() if text is None else read_text(Path(text))
        _check_unseen(self._text, self._options.get("calibrate"))
        source = open_source(
            os.fspath(asked.src), asked.key, config=asked.config, announce_download=asked.dry_run
        )
        self._weights = sum(math.prod(tensor.shape) for tensor in set(source.tensors.values()))
        self._name_model(source, name, base_model)
        self._notices: list[str] = []

    def _name_model(self, source: Source, name: str | None, base_model: str | None) -> None:
        """Choose the names. Those of the user's files and folders stay out of the provenance."""
        source, earlier = take_provenance(source)
        adapters = self._asked.adapters or ()
        adapters = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
        on_hub = [str(a).removeprefix(HUB) if str(a).startswith(HUB) else "" for a in adapters]
        record = extend_provenance(source, earlier, adapters=on_hub, dtype=None, calibration=None)
        origin = re.sub(r"(?i)\.(gguf|safetensors|bin|pth?)$", "", str(record.get("source", "")))
        self._base_model = base_model or (origin if HUB_NAME.fullmatch(origin) else None)
        stated = source.metadata.get(MODEL_NAME)
        own = record.get("name") or self._base_model or stated or origin
        self._name = str(own).rpartition("/")[2] if name is None else name
        self._stem = re.sub(r"[^\w.]+", "-", self._name).strip("-.")
        if not stays_inside(f"{self._stem}-Q8_0.gguf") or not 0 < len(self._stem.encode()) <= 180:
            raise ValueError(f"{self._name!r:.80} cannot name a file; give a shorter, plain --name")
        record |= {"name": self._name, "source": self._base_model or "local"}
        if "adapters" in record:
            names = (a.get("source") if isinstance(a, dict) else a for a in record["adapters"])
            record["adapters"] = [n if HUB_NAME.fullmatch(str(n)) else "local" for n in names]
        self._record = record
        self._edits = {key: "" for key in _PATHS_IN_METADATA if key in source.metadata}
        if is_phi3(self._name) == is_phi3(stated):  # or llama.cpp would tokenize differently
            self._edits[MODEL_NAME] = self._name
        elif not stated:
            self._edits["general.basename"] = self._name

    def _conversion(self, rung: _Rung, folder: Path) -> Conversion:
        options, record = dict(self._options), dict(self._record)
        if rung is _ORIGINAL or not rung.is_rounded:
            options = {key: value for key, value in options.items() if key not in _FOR_CALIBRATION}
        elif self._asked.imatrix is not None:
            options.pop("work_dir", None)
        if rung is _ORIGINAL:
            options |= {"tensor_types": None, "max_shard_size": None}
        else:
            options["max_shard_size"] = options.get("max_shard_size") or _HUB_FILE_BYTES
            record |= {"tool": f"llama-convert {VERSION}", "type": rung.dtype}
            record["calibration"] = self._calibration if rung.is_rounded else None
        stated = encode_provenance({key: value for key, value in record.items() if value})
        options["metadata"] = {METADATA_KEY: stated, **self._edits, **(self._asked.metadata or {})}
        path = folder / f"{self._stem}-{rung.label}.gguf"
        options |= {"dtype": rung.dtype, "size": rung.size, "force": True}
        return Conversion(self._asked.src, path, **options)

    @property
    def _calibration(self) -> str:
        given = self._options.get("calibrate")
        return "imatrix" if given is None else str(given) if given in (BUILTIN, SELF) else "text"

    def run(self, rungs: list[_Rung]) -> PackageSummary:
        steps = (types for least, types in _LADDER.items() if self._weights >= least)
        rungs = rungs or _rungs([dtype for types in steps for dtype in types], ())
        # An existing folder may be a mount point, and a rename cannot cross into one.
        beside = self._folder / SUMS if self._folder.exists() else self._folder
        with scratch_folder(beside) as self._scratch:
            (staged := self._scratch / STAGED).mkdir()
            plan = self._plan(rungs, staged)
            if self._asked.dry_run:
                return plan
            check_space(beside, plan.space)
            if self._asked.progress:
                files, size = counted(len(plan.sizes), "file"), size_text(sum(plan.sizes.values()))
                space = size_text(plan.space)
                print(f"Packaging {files} of {size}; this needs {space} of disk", file=sys.stderr)
            plan = self._make(rungs, staged, plan)
            incoming = sorted(os.listdir(staged), key=lambda name: (name == SUMS, name))
            if beside == self._folder:
                system.replace(staged, self._folder)
                system.flush_folder(self._folder.parent)
            else:
                replaced = (name for name in incoming if os.path.lexists(self._folder / name))
                exchange(self._scratch, sorted({*self._outgoing, *replaced}), incoming)
        return replace(plan, seconds=time.perf_counter() - self._started)

    def _plan(self, rungs: list[_Rung], staged: Path) -> PackageSummary:
        """Raise every error that can be known without reading the weights, and add up the space."""

        def dry_run(rung: _Rung) -> Conversion:
            return replace(self._conversion(rung, staged), dry_run=True)

        typed, sizes = [rung for rung in rungs if rung.dtype], {}
        with warnings.catch_warnings(action="ignore"):  # the real run gives them
            original, *summaries = convert_all([*map(dry_run, (_ORIGINAL, *typed))])
            for rung in rungs:
                if rung.size is not None:
                    output = _Output(dry_run(rung))
                    candidates = Candidates(output.original, output.choices, output.source.tensors)
                    candidates.check_reachable(rung.size, output.size_with)
                    largest = output.size_with(output.choices.changes)
                    sizes[output.path.name] = min(rung.size, largest)
        blocks = {(n, *t) for summary in summaries for n, t in summary.tensors.items()}
        rounded = sum(sizes.values()) + sum(
            math.prod(shape) // DTYPES[dtype].block_elements * DTYPES[dtype].block_bytes
            for _, dtype, shape in blocks
            if DTYPES[dtype].has_blocks
        )
        sizes |= {Path(summary.files[0]).name: summary.size for summary in summaries}
        made = sum(size for name, size in sizes.items() if name not in self._earlier)
        vocabulary = original.tensors.get("token_embd.weight", ("", (0,)))[1][0]
        logits = 4 * vocabulary * min(len(self._text) // 3, _MOST_TOKENS)
        # In turn: the original and the runtime's copy of it; the files and the rounded blocks;
        # the files and up to two copies of the one that is being scored.
        waiting = min(rounded, made) * (self._asked.work_dir is None)
        most = max(2 * original.size, made + max(waiting, 2 * max(sizes.values())))
        return PackageSummary(dict(sorted(sizes.items(), key=lambda item: item[1])), most + logits)

    def _make(self, rungs: list[_Rung], staged: Path, plan: PackageSummary) -> PackageSummary:
        original, vision = self._write_original(staged)
        recipe = self._recipe([original, *([staged / vision] if vision else [])])
        files = self._still_good(recipe, rungs)
        kept = [file.parts[0] for file in files]
        rungs = [rung for rung in rungs if rung.label not in {file.label for file in files}]
        header = read_header(InputFile.at(original))
        with named_as(original, self._asked.src):
            spec = open_source(original).binding.spec
        if spec.pooling or not spec.family.causal:
            raise FormatError(
                f"{self._asked.src}: a package's scores are for models that predict text, and this "
                f"{spec.family} does not; convert it to each type with `llama-convert IN OUT.gguf`"
            )

        with (self._scratch / "logits").open("w+b") as logits:
            with named_as(original, self._asked.src):
                reference = self._run_original(original, logits) if rungs else None
            original.unlink()
            made = self._write(rungs, staged, vision)
            sums = _checksums(staged, os.listdir(staged))
            if reference:
                files += self._score(made, staged, sums, reference, recipe)
        files.sort(key=lambda file: (file.size, file.kl_divergence))
        release = Release(
            *(self._name, self._stem, files, vision, self._base_model, spec, header.metadata),
            has_adapters="adapters" in self._record,
            calibration=self._calibration,
            is_refined=bool(self._options.get("refine")),
            has_own_text=self._has_own_text,
        )
        quality = {file.parts[0]: asdict(file) for file in files}
        texts = {
            "README.md": model_card.card(release),
            "Modelfile": model_card.modelfile(release),
            model_card.PLOT: model_card.plot(files, release.worthwhile),
            QUALITY: json.dumps(quality, indent=2) + "\n",
        }
        sums |= {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        staying = {part for file in files if file.parts[0] in kept for part in file.parts}
        sums |= {part: self._earlier[part] for part in staying}
        texts[SUMS] = "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))
        access = Access.of((self._folder if kept else staged) / (kept or [*quality])[0])
        for name, text in texts.items():
            _write_text(staged / name, text, access)
        self._outgoing -= staying
        self._notices += model_card.shortcomings(release)
        return replace(plan, quality=quality, kept=kept, notices=list(dict.fromkeys(self._notices)))

    def _write_original(self, staged: Path) -> tuple[Path, str | None]:
        """Write the model without loss, and check it. Its vision tower is the release's."""
        with warnings.catch_warnings(action="ignore"):
            (summary,) = convert_all([self._conversion(_ORIGINAL, self._scratch)])
        original, vision = Path(summary.files[0]), None
        self._check(original, "it would be published with this fault")
        for path in self._scratch.glob("mmproj-*.gguf"):
            self._check(path, "its vision tower has this fault")
            kind = max(read_header(InputFile.at(path)).tensors, key=lambda t: t.size).dtype.name
            path.rename(staged / (vision := f"mmproj-{self._stem}-{kind.upper()}.gguf"))
        return original, vision

    def _check(self, path: Path, what: str) -> None:
        verdict = check_gguf(path)
        for _, _, problem, remedy in verdict.faults:
            flags = re.search(r"NEW\.gguf (--[^`]*)`", remedy)
            advice = f"add {flags[1]}" if flags else "mend the model"
            raise FormatError(f"{self._asked.src}: {what}: {problem}; {advice}")
        self._notices += (finding.problem for finding in verdict.findings)

    def _recipe(self, originals: list[Path]) -> str:
        """Digest what the files and their figures depend on, by content and never by path."""
        options = self._options
        inputs = [options.get(key) for key in ("calibrate", "imatrix")]
        paths = [*originals, *(Path(p) for p in inputs if p not in (None, BUILTIN, SELF))]
        parts: list[object] = [VERSION, self._stem, self._text, self._calibration]
        parts += [list((self._asked.tensor_types or {}).items()), self._asked.max_shard_size]
        parts += [self._asked.engine, self._asked.device, bool(options.get("refine"))]
        for path in paths:
            with path.open("rb") as file:
                parts.append(hashlib.file_digest(file, xxh3_128).digest())
        return digest_of(parts)

    def _still_good(self, recipe: str, rungs: list[_Rung]) -> list[PackagedFile]:
        """Return the files of an earlier run that this one would make just the same."""
        if QUALITY not in self._earlier:
            return []
        entries = json.loads((self._folder / QUALITY).read_bytes()).values()
        try:
            files = [PackagedFile(**entry) for entry in entries if entry["recipe"] == recipe]
        except (KeyError, TypeError):
            files = []
        if len(files) < len(entries) and not self._asked.force:
            problem = "it holds a package of another model, name, text, version or flags"
            raise FileExistsError(errno.EEXIST, f"{problem}; {_ADD_FORCE}", str(self._asked.dst))
        limits = {rung.label: rung.size for rung in rungs}
        fitting = (file for file in files if file.size <= (limits.get(file.label) or file.size))
        return [file for file in fitting if set(file.parts) <= self._earlier.keys()]

    def _run_original(self, original: Path, logits: BinaryIO) -> Reference:
        with predictor(str(original), scratch=self._scratch, threads=self._threads) as model:
            if not model.tokenizer:
                raise FormatError(f"{self._asked.src}: it has no tokenizer to read a text with")
            tokens = model.tokenizer.encode(self._text[: 8 * _MOST_TOKENS])
            if len(tokens) < _LEAST_TOKENS:
                raise ValueError(f"--text is too short; give at least {_LEAST_TOKENS} tokens")
            if len(tokens) > _MOST_TOKENS:
                self._notices.append(f"only the text's first {_MOST_TOKENS:,} tokens are scored")
            reference = Reference(split(tokens[:_MOST_TOKENS], model.context_length), logits)
            with progress_bar("the original", reference.tokens, self._asked.progress) as advance:
                reference.compute(model, advance)
        return reference

    @property
    def _threads(self) -> int | None:
        """With an executor, `threads` counts its workers."""
        return None if self._asked.executor else self._asked.threads

    def _write(self, rungs: list[_Rung], staged: Path, vision: str | None) -> dict[str, list[str]]:
        """Return the names of each rung's parts."""
        made = {}
        conversions = [self._conversion(rung, staged) for rung in rungs]
        summaries = convert_all(conversions, assess=False) if rungs else ()  # they are scored next
        for rung, summary in zip(rungs, summaries, strict=True):
            for path in staged.glob("mmproj-*.gguf"):
                if path.name != vision and str(path) not in summary.files[:1]:
                    path.unlink()
            made[rung.label] = [Path(path).name for path in summary.files if Path(path).exists()]
            self._check(staged / made[rung.label][0], f"its {rung.label} came out with this fault")
            notes = (note for note in summary.notices if note not in summary.warnings)
            self._notices += (note for note in notes if "mmproj-" not in note)  # that copy is gone
        return made

    def _score(
        self,
        made: dict[str, list[str]],
        staged: Path,
        sums: Mapping[str, str],
        reference: Reference,
        recipe: str,
    ) -> list[PackagedFile]:
        files, work = [], self._asked.work_dir
        with progress_bar("scoring", reference.tokens * len(made), self._asked.progress) as advance:
            for label, parts in made.items():
                name = f"score-{digest_of([recipe, *(sums[part] for part in parts)])}.json"
                saved = None if work is None else Path(work, name)
                if quality := _saved_quality(saved):
                    advance(reference.tokens)
                else:
                    path = str(staged / parts[0])
                    with predictor(path, scratch=self._scratch, threads=self._threads) as model:
                        quality = Quality.of(reference.compare(model, advance))
                    if not np.isfinite(quality).all():
                        raise FormatError(
                            f"{self._asked.src}: as {label}, its outputs are not finite; leave "
                            "that type out"
                        )
                    if saved:
                        saved.parent.mkdir(parents=True, exist_ok=True)
                        _write_text(saved, json.dumps(quality), Access())
                files.append(_packaged(label, parts, staged, quality, recipe))
        return files


def _packaged(label: str, parts: list[str], folder: Path, of: Quality, recipe: str) -> PackagedFile:
    return PackagedFile(
        label,
        parts,
        sum((folder / part).stat().st_size for part in parts),
        bits_per_weight(open_source(folder / parts[0])) or 0,
        *(of.kl_divergence, of.kl_standard_error, of.kl_99th_percentile, of.top1_agreement),
        *(of.perplexity_b, of.perplexity_a, of.tokens, recipe),
    )


def _saved_quality(path: Path | None) -> Quality | None:
    with suppress(OSError, ValueError, TypeError):
        return Quality(*json.loads(path.read_bytes())) if path else None
    return None


def _write_text(path: Path, text: str, access: Access) -> None:
    with publishing(path, len(content := text.encode()), access=access) as partial:
        system.write_at(partial.fd, content, 0)


def scoring_text() -> str:
    content = resources.files(__package__).joinpath("scoring_text.toml").read_text("utf-8")
    return str(tomllib.loads(content)["text"])


def _check_unseen(text: str, calibrate: StrPath | None) -> None:
    """Refuse to score on the calibration text, which would flatter every file."""
    if calibrate in (None, SELF):
        return
    seen = "\n".join(document.get("text", "") for document in builtin_documents())
    if calibrate != BUILTIN:
        with open(calibrate, encoding="utf-8-sig", errors="replace") as file:
            seen = file.read(64 << 20)
    text, seen = (" ".join(each.split()) for each in (text[: 8 * _MOST_TOKENS], seen))
    starts = range(0, max(len(text) - _PASSAGE, 1), max(_PASSAGE, len(text) // _PASSAGES))
    shared = sum(text[at : at + _PASSAGE] in seen for at in starts)
    if text and shared > _MOST_SHARED * len(starts):
        raise ValueError(
            f"{shared / len(starts):.0%} of the text to score on is in the calibration text, which "
            "would flatter every file; give --text another"
        )


def _earlier_package(folder: Path, asked: Conversion) -> tuple[dict[str, str], set[str]]:
    """Return the checksums of an earlier run's unchanged files, and the names of all its files.

    Anything else in the folder is refused, unless that is forced.
    """
    label = os.fspath(asked.dst)
    if not folder.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder; create it first", str(folder.parent))
    if asked.work_dir is not None:
        work = Path(asked.work_dir).resolve()
        if work.is_relative_to(folder.resolve()):
            raise ValueError("--work-dir would be uploaded with the package; keep it outside")
        if work.exists() and not work.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "--work-dir must be a folder", str(work))
    if not os.path.lexists(folder):
        return {}, set()
    if not folder.is_dir():
        raise FileExistsError(errno.EEXIST, "it is not a folder; choose another name", label)
    names, stated = set(os.listdir(folder)).difference(_TOOLS_FILES), {}
    if {SUMS, QUALITY} <= names:
        lines = (folder / SUMS).read_text("utf-8", errors="replace")
        stated = {name: sha for sha, name in re.findall(r"(?m)^([0-9a-f]{64})  (.+)$", lines)}
    ours = {name for name in names if name in stated and (folder / name).is_file()}
    others = names - ours - ({SUMS} if stated else set())
    if others and not asked.force:
        problem = f"it holds other things ({printable(listed(sorted(others), A_FEW))})"
        raise FileExistsError(errno.EEXIST, f"{problem}; {_ADD_FORCE} to write beside them", label)
    same = {name: sha for name, sha in _checksums(folder, ours).items() if sha == stated[name]}
    if (changed := sorted(ours - same.keys())) and not asked.force:
        problem = f"{printable(listed(changed, A_FEW))} changed since it was packaged"
        raise FileExistsError(errno.EEXIST, f"{problem}; {_ADD_FORCE} to replace that", label)
    return same, ours


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def sha256(name: str) -> dict[str, str]:
        with (folder / name).open("rb") as file:
            return {name: hashlib.file_digest(file, "sha256").hexdigest()}

    sums: dict[str, str] = {}
    run_jobs(sha256, names, sums.update)
    return sums
