"""How close quantised files are to the original: ours, and llama.cpp's at their best.

Both sides calibrate on the built-in text, and are judged on news stories, Python and
Bulgarian. The peer's files take hours to make, so they are kept, each with what it cost. Ours
are made again in every run, unless BENCH_KEEP is set.
"""

import functools
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from llama_convert.convert.calibration.layerwise import OnRuntime
from llama_convert.convert.calibration.texts import builtin_text
from llama_convert.convert.divergence import divergence
from llama_convert.convert.reports.runnable import as_our_file
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.convert.sources import open_source
from llama_convert.runtime import Decoder

from . import llama_cpp, prose
from .harness import WORK, Result
from .processes import COMMAND

PEER, PEERS_STEPS = "llama-quantize with an imatrix", "llama.cpp's convert, imatrix and quantize"
TEXTS = {"prose": prose.news, "code": prose.code, "Bulgarian": prose.bulgarian}
WINDOW = 512
_CALIBRATION_CHARACTERS = 75_500  # 32 windows
_SAMPLING_SECONDS = 0.05
# Left alone, llama-quantize gives some of a Q4_0 file's tensors other types than ours have.
_SAME_TYPES = {"q4_0": ("--pure", "--token-embedding-type", "q8_0")}


class Made(NamedTuple):
    path: Path
    seconds: float
    peak: int  # bytes of private memory


@functools.cache
def encyclopedia_file():
    WORK.mkdir(parents=True, exist_ok=True)
    path = WORK / "encyclopedia.txt"
    path.write_text(prose.encyclopedia(_CALIBRATION_CHARACTERS), encoding="utf-8")
    return path


def imatrix_command(floats, text, output):
    options = ("-c", str(WINDOW), "-t", str(llama_cpp.THREADS), "--no-ppl")
    files = ("-m", floats, "-f", text, "-o", output)
    return [llama_cpp.program("llama-imatrix"), *files, *options]


def cost_of(command):
    """Return seconds, and the peak. That leaves mapped files out, so it has to be sampled."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(_SAMPLING_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


class Model:
    """A model of the hub, and the files that each side makes of it."""

    def __init__(self, name, judged_windows, text=None):
        """`judged_windows` are taken from each of TEXTS. A `text` replaces the built-in one."""
        WORK.mkdir(parents=True, exist_ok=True)
        self.folder, self._judged_windows = llama_cpp.hub_folder(name), judged_windows
        self.name = name.partition("/")[2].removesuffix("-Instruct").removesuffix("-instruct")
        self.name += f" on {text.stem}" if text else ""
        self._text, self._scores = text, {}
        for stale in () if os.environ.get("BENCH_KEEP") else WORK.glob(f"{self.name}-ours-*"):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()

    def path(self, label, suffix=".gguf"):
        return WORK / f"{self.name}-{label}{suffix}"

    def made(self, label, command, suffix=".gguf"):
        """Run `command(path)`, unless it has run to its end before."""
        path, record = self.path(label, suffix), self.path(label, ".cost")
        if not (record.exists() and path.exists()):
            record.write_text(json.dumps(cost_of(command(path))))
        return Made(path, *json.loads(record.read_text()))

    def floats(self):
        return self.made("bf16", functools.partial(llama_cpp.convert_command, self.folder))

    def builtin_windows(self):
        """Return the ids that we calibrate on, and the tokenizer."""
        source = open_source(self.folder)
        model = OnRuntime(source, Pipeline([source], self.path("unwritten")))
        return builtin_text(model).calibration, model.text

    def imatrix(self):
        def command(path):
            if not (text := self._text):
                windows, tokenizer = self.builtin_windows()
                spelled = (
                    tokenizer.detokenize(ids.tolist(), skip_special_tokens=False) for ids in windows
                )
                (text := self.path("builtin", ".txt")).write_text("\n".join(spelled), "utf-8")
            return [*imatrix_command(self.floats().path, text, path), "--parse-special"]

        return self.made("imatrix", command)

    def theirs(self, mix, *, plain=False):
        def command(path):
            options = () if plain else (*_SAME_TYPES.get(mix, ()), "--imatrix", self.imatrix().path)
            return llama_cpp.quantize_command(self.floats().path, path, mix.upper(), *options)

        return self.made(f"{mix}-{'plain' if plain else 'imatrix'}", command)

    def ours(self, label, *options):
        words = [*COMMAND, self.folder]
        return self.made(f"ours-{label}", lambda path: [*words, path, "--force", *options])

    def _calibration(self, reusing):
        work = ("--work-dir", self.path("ours-work", "")) if reusing else ()
        return "--calibrate", self._text or "builtin", *work

    def calibrated(self, mix, *, by_size=False, refine=False, reusing=False):
        """Make one file on the peer's text. Its cost means nothing if it is `reusing` work."""
        choice = ("--size", str(self._size_of(mix))) if by_size else ("--dtype", mix)
        label = mix + "-by-size" * by_size + "-refined" * refine + "-reusing" * reusing
        return self.ours(label, *choice, *self._calibration(reusing), *["--refine"] * refine)

    def package(self, mixes):
        """Make a folder of files named `ours-MIX.gguf`, and keep the work for further files."""
        options = ("--name", "ours", "--types", ",".join(mixes), *self._calibration(reusing=True))
        words = [*COMMAND, "package", self.folder]
        return self.made("ours-package", lambda path: [*words, path, *options], "")

    def packaged_files(self, mixes):
        return {mix: self.package(mixes).path / f"ours-{mix.upper()}.gguf" for mix in mixes}

    def _size_of(self, mix):
        return self.theirs(mix).path.stat().st_size

    @functools.cached_property
    def _original(self):
        """The windows of all the texts, and the original's logits for them."""
        tokens = WINDOW * self._judged_windows
        with as_our_file(str(self.folder)) as path, Decoder(path) as decoder:
            ids = [decoder.tokenize(text(10 * tokens))[:tokens] for text in TEXTS.values()]
            windows = np.reshape(ids, (-1, WINDOW)).tolist()
            return windows, list(_logits(decoder, windows))

    def score(self, file):
        """Return the mean KL divergence from the original on each of TEXTS.

        Every file runs on our runtime, which like llama.cpp's rounds inputs to 8 bits.
        """
        if file not in self._scores:
            windows, expected = self._original
            with as_our_file(str(file)) as path, Decoder(path) as decoder:
                pairs = zip(expected, _logits(decoder, windows), strict=True)
                each = np.reshape([divergence(*pair).kl for pair in pairs], (len(TEXTS), -1))
            self._scores[file] = each.mean(1)
            print(file.name, dict(zip(TEXTS, each.mean(1).round(4).tolist(), strict=True)))
        return self._scores[file]

    def compare(self, work, ours, peer_name, theirs, at_most):
        """Return the row for two files. Each text counts alike, whatever its level of KL."""
        if ours.stat().st_size > theirs.stat().st_size * 1.005:
            raise RuntimeError(f"{ours} is larger than {theirs}")
        pair = map(self.mean_score, (ours, theirs))
        work = f"{self.name}, {work}: KL"
        return Result(work, peer_name, *pair, "nats", at_most=at_most, headline=True)

    def mean_score(self, file):
        return float(np.exp(np.log(self.score(file)).mean()))

    def beside_peer(self, mix, at_most, *, by_size=False, refine=False):
        how = "`--size` of" if by_size else "`--refine`," if refine else "calibrated"
        ours = self.calibrated(mix, by_size=by_size, refine=refine).path
        return self.compare(f"{how} {mix.upper()}", ours, PEER, self.theirs(mix).path, at_most)

    def time_beside_peer(self, mix, at_most, *, by_size=False):
        """Each side runs once, as it takes minutes."""
        peer = sum(step.seconds for step in (self.floats(), self.imatrix(), self.theirs(mix)))
        ours = self.calibrated(mix, by_size=by_size).seconds
        work = f"{self.name} to {'`--size` of' if by_size else 'calibrated'} {mix.upper()}"
        return Result(work, PEERS_STEPS, ours, peer, "s", at_most=at_most, headline=True)


def _logits(decoder, windows):
    return (decoder.context().feed(window, all_logits=True) for window in windows)
