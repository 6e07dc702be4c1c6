"""Small mixture-of-experts files whose every value names its expert, and a disk that misbehaves."""

import errno
import threading

import numpy as np

from llama_convert.format import save
from llama_convert.format.container import map_container
from llama_convert.native import system

LAYERS, EXPERTS = (0, 2), 8
EXPERT_BYTES = 2 * 4096
PATIENCE = 20  # seconds after which a test takes a wait for a hang


def value(layer, expert, base=0):
    return base + 100 * layer + expert


def write_experts(path, base=0):
    """Return each layer a stack and a tensor for each expert, so that an expert takes two reads."""
    tensors = {"embed": np.ones(5)}
    for layer in LAYERS:
        values = value(layer, np.arange(EXPERTS, dtype=np.float32), base)
        tensors[f"l.{layer}.experts.up"] = np.tile(values[:, None, None], (1, 4, 8))
        for expert in range(EXPERTS):
            tensors[f"l.{layer}.experts.{expert}.down"] = np.full((8, 4), values[expert])
    save(tensors, path)
    return path


def assert_holds(cache, layer, ids, slots):
    for stack in cache.weights(layer).values():
        for expert, slot in zip(np.ravel(ids), np.ravel(slots), strict=True):
            assert (stack[slot] == value(layer, expert)).all()


def use(cache, layer, ids):
    with cache.acquire(layer, ids) as slots:
        assert_holds(cache, layer, ids, slots)
    return slots


class Disk:
    """Records the reads of experts. `faults` maps (layer, expert) to what its second read does."""

    def __init__(self, path, monkeypatch):
        index = map_container(path).index
        self._experts = {
            index.offset(index.tensors[f"l.{layer}.experts.{expert}.down"]): (layer, expert)
            for layer in LAYERS
            for expert in range(EXPERTS)
        }
        self.reads, self.faults = [], {}
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._read_at = system.read_at
        monkeypatch.setattr(system, "read_at", self._read)

    def _read(self, fd, buffer, offset):
        if expert := self._experts.get(offset):
            self.reads.append(expert)
        fault = self.faults.get(expert)
        if fault == "stall":
            self.stalled.set()
            self.resume.wait(PATIENCE)
        count = self._read_at(fd, buffer, offset)
        if fault in ("error", "short", "damage"):
            buffer[:16] = 0xFF
        if fault == "error":
            raise OSError(errno.EIO, "Input/output error")
        return 16 if fault == "short" else count
