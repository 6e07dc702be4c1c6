"""The cache beside a plain dict, with reads that fail."""

from contextlib import ExitStack

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from llama_convert.format import FormatError
from llama_convert.loader import ExpertCache
from support.expert_files import EXPERTS, LAYERS, Disk, assert_holds

SLOTS = 4
ERRORS = {"error": OSError, "short": FormatError, "damage": FormatError}


class Machine(RuleBasedStateMachine):
    def __init__(self, path, disk):
        super().__init__()
        self.cache, self.disk = ExpertCache(path, slots=SLOTS), disk
        self.resident = {layer: {} for layer in LAYERS}  # least recently used first
        self.held, self.reads = [], []
        self.hits = self.evictions = 0
        disk.reads.clear()

    @rule(
        layer=st.sampled_from(LAYERS),
        ids=st.lists(st.integers(0, EXPERTS - 1), max_size=SLOTS + 2),
        broken=st.dictionaries(st.integers(0, EXPERTS - 1), st.sampled_from([*ERRORS]), max_size=2),
        keep=st.booleans(),
    )
    def acquire(self, layer, ids, broken, keep):
        self.disk.faults = {(layer, expert): fault for expert, fault in broken.items()}
        error = self.predict(layer, list(dict.fromkeys(ids)), broken)
        block = ExitStack()
        if error:
            with pytest.raises(error):
                block.enter_context(self.cache.acquire(layer, ids))
            return
        slots = block.enter_context(self.cache.acquire(layer, ids))
        assert_holds(self.cache, layer, ids, slots)
        if keep:
            self.held.append((layer, ids, slots, block))
        else:
            block.close()

    def predict(self, layer, wanted, broken):
        resident = self.resident[layer]
        pinned = {expert for at, ids, *_ in self.held if at == layer for expert in ids}
        if len(pinned.union(wanted)) > SLOTS:
            return ValueError if len(wanted) > SLOTS else RuntimeError
        missing = [expert for expert in wanted if expert not in resident]
        for expert in missing:
            if len(resident) == SLOTS:
                del resident[next(e for e in resident if e not in pinned.union(wanted))]
                self.evictions += 1
            resident[expert] = True
            self.reads.append((layer, expert))
        if failed := broken.keys() & missing:
            for expert in failed:
                del resident[expert]
            return ERRORS[broken[min(failed)]]
        for expert in wanted:
            resident[expert] = resident.pop(expert)
        self.hits += len(wanted) - len(missing)
        return None

    @rule(layer=st.sampled_from(LAYERS), stray=st.sampled_from([-1, EXPERTS, 1 << 40]))
    def acquire_out_of_range(self, layer, stray):
        with pytest.raises(ValueError, match="out of range"), self.cache.acquire(layer, [0, stray]):
            pass

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def release(self, data):
        self.held.pop(data.draw(st.integers(0, len(self.held) - 1)))[-1].close()

    @invariant()
    def agrees(self):
        stats = self.cache.stats
        assert (stats.hits, stats.evictions) == (self.hits, self.evictions)
        assert stats.misses == len(self.reads)
        assert sorted(self.disk.reads) == sorted(self.reads)
        for layer, ids, slots, _ in self.held:
            assert_holds(self.cache, layer, ids, slots)

    def teardown(self):
        self.cache.close()


def test_the_cache_behaves_like_a_dict(path, monkeypatch):
    disk = Disk(path, monkeypatch)
    run_state_machine_as_test(
        lambda: Machine(path, disk), settings=settings(max_examples=60, stateful_step_count=40)
    )
