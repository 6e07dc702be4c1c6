"""How close SmolLM2's quantised files are to the original: ours, and llama.cpp's at their best.

Both sides calibrate on the same paragraphs of Wikipedia, and are judged on news stories.
"""

import functools
import subprocess

import numpy as np

from llama_convert.convert.divergence import divergence
from llama_convert.convert.reports.runnable import as_our_file
from llama_convert.runtime import Decoder

from . import llama_cpp, prose
from .harness import WORK, Result
from .processes import COMMAND

PEER = "llama-quantize with an imatrix"
TARGETS = {"q4_0": 0.72, "iq4_nl": 0.82, "q4_k_m": 0.80, "size": 0.65}  # of the peer's KL
_CALIBRATION_CHARACTERS = 75_500  # 32 windows
_WINDOW, _JUDGED_WINDOWS = 512, 8
# Left alone, llama-quantize gives some of a Q4_0 file's tensors other types than ours have.
_SAME_TYPES = {"q4_0": ("--pure", "--token-embedding-type", "q8_0")}


@functools.cache
def calibration_text():
    WORK.mkdir(parents=True, exist_ok=True)
    path = WORK / "calibration.txt"
    path.write_text(prose.encyclopedia(_CALIBRATION_CHARACTERS), encoding="utf-8")
    return path


def imatrix_command(floats, output):
    options = ("-c", str(_WINDOW), "-t", str(llama_cpp.THREADS), "--no-ppl")
    files = ("-m", floats, "-f", calibration_text(), "-o", output)
    return [llama_cpp.program("llama-imatrix"), *files, *options]


def kept(size, name):
    """Return the path at which one of llama.cpp's files is kept between runs."""
    return WORK / f"SmolLM2-{size}-{name}.gguf"


def peer_file(size, mix):
    """Return llama.cpp's file, made with an importance matrix."""

    def measure(path):
        return imatrix_command(llama_cpp.peer_gguf(size), path)

    def quantize(path):
        options = (*_SAME_TYPES.get(mix, ()), "--imatrix", _made(kept(size, "imatrix"), measure))
        return llama_cpp.quantize_command(llama_cpp.peer_gguf(size), path, mix.upper(), *options)

    return _made(kept(size, f"{mix}-imatrix"), quantize)


def _made(path, command):
    if not path.exists():
        partial = path.with_suffix(".partial.gguf")
        subprocess.run(command(partial), check=True, capture_output=True)
        partial.rename(path)
    return path


def our_command(size, output, *options):
    return [*COMMAND, llama_cpp.smollm2(size), output, "--force", "--quiet", *options]


class Judge:
    """Runs every file on our runtime, which like llama.cpp's rounds inputs to 8 bits."""

    def __init__(self, size):
        self.size = size
        with as_our_file(str(llama_cpp.smollm2(size))) as path, Decoder(path) as original:
            ids = original.tokenize(prose.news(10 * _WINDOW * _JUDGED_WINDOWS))
            self._windows = np.reshape(ids[: _WINDOW * _JUDGED_WINDOWS], (-1, _WINDOW)).tolist()
            self._expected = list(self._logits(original))
        self.peer = functools.cache(lambda mix: self.score(peer_file(size, mix)))

    def _logits(self, decoder):
        return (decoder.context().feed(window, all_logits=True) for window in self._windows)

    def score(self, file):
        """Return the file's bytes, and its mean KL divergence from the original."""
        with as_our_file(str(file)) as path, Decoder(path) as decoder:
            pairs = zip(self._expected, self._logits(decoder), strict=True)
            return file.stat().st_size, float(np.mean([divergence(*pair).kl for pair in pairs]))

    def ours(self, *options):
        output = WORK / "ours.gguf"
        subprocess.run(our_command(self.size, output, *options), check=True)
        found = self.score(output)
        output.unlink()
        return found

    def compare(self, case, ours=None):
        """Return the row for one of TARGETS, and our score, which is made here if not given."""
        mix = "q4_k_m" if case == "size" else case
        peer_bytes, peer_kl = self.peer(mix)
        choice = ("--size", str(peer_bytes)) if case == "size" else ("--dtype", mix)
        size, kl = ours or self.ours(*choice, "--calibrate", calibration_text())
        if size > peer_bytes * 1.005:
            raise RuntimeError(f"our {case} has {size} bytes, and the peer's only {peer_bytes}")
        what = "`--size` of Q4_K_M" if case == "size" else f"calibrated {mix.upper()}"
        work = f"SmolLM2-{self.size}, {what}: KL"
        row = Result(work, PEER, kl, peer_kl, "nats", at_most=TARGETS[case], headline=True)
        return row, (size, kl)
