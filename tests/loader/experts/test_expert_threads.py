import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

from llama_convert.loader import ExpertCache
from llama_convert.loader.experts import slots
from support.expert_files import EXPERTS, LAYERS, PATIENCE, assert_holds, use
from support.forking import skip_unless_children_can_thread

MOMENT = 0.25  # long enough for a call that is not blocked to end
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture
def start():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


def is_blocked(future):
    return not wait([future], MOMENT).done


def test_many_threads_never_see_a_wrong_expert(cache, disk, start):
    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(250):
            layer, ids = rng.choice(LAYERS), rng.integers(EXPERTS, size=rng.integers(1, 4))
            cache.prefetch(rng.choice(LAYERS), rng.integers(EXPERTS, size=rng.integers(5)))
            disk.faults = {(layer, rng.integers(EXPERTS)): "error"}
            try:
                with cache.acquire(layer, ids) as slots:
                    assert_holds(cache, layer, ids, slots)
                    time.sleep(0)
                    assert_holds(cache, layer, ids, slots)
            except OSError:
                failures.append(seed)

    failures, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for future in [start(work, seed) for seed in range(6)]:
            future.result(3 * PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(failures) < 750
    assert cache.stats.hits
    assert cache.stats.evictions


def test_two_threads_read_an_expert_once_and_others_go_on(cache, disk, start):
    disk.faults = {(0, 1): "stall"}
    both = [start(use, cache, 0, [1]) for _ in range(2)]
    assert disk.stalled.wait(PATIENCE)
    use(cache, 2, [1])
    use(cache, 0, [4, 5])
    assert all(map(is_blocked, both))
    disk.resume.set()
    assert both[0].result(PATIENCE) == both[1].result(PATIENCE)
    assert disk.reads.count((0, 1)) == 1
    assert (cache.stats.hits, cache.stats.misses) == (1, 4)


def test_prefetch_reads_in_the_background(cache, disk, start):
    disk.faults = {(0, 1): "stall"}
    cache.prefetch(0, [1, 2])
    assert disk.stalled.wait(PATIENCE)
    needing_its_slot = start(use, cache, 0, [2, 3, 4])
    assert is_blocked(needing_its_slot)
    disk.resume.set()
    needing_its_slot.result(PATIENCE)
    assert sorted(disk.reads) == [(0, 1), (0, 2), (0, 3), (0, 4)]
    assert (cache.stats.hits, cache.stats.misses) == (1, 2)


def test_prefetch_takes_only_unpinned_slots(cache, disk):
    with cache.acquire(0, [0, 1]) as slots:
        cache.prefetch(0, [5, 6, 7, 4])
        use(cache, 0, [5])
        assert_holds(cache, 0, [0, 1], slots)
    assert sorted(disk.reads) == [(0, 0), (0, 1), (0, 5)]


def test_a_failed_prefetch_is_reported_by_acquire(cache, disk):
    disk.faults = {(0, 1): "error"}
    cache.prefetch(0, [1])
    with pytest.raises(OSError, match=r"moe\.bin"):
        use(cache, 0, [1])
    disk.faults = {}
    use(cache, 0, [1])


def test_acquire_waits_for_another_threads_pins(cache, start):
    with cache.acquire(0, [0, 1]) as slots:
        waiting = start(use, cache, 0, [2, 3])
        assert is_blocked(waiting)
        use(cache, 0, [1, 7])  # nesting still works while it waits
        assert_holds(cache, 0, [0, 1], slots)
    waiting.result(PATIENCE)


def test_small_requests_queue_behind_a_large_one(cache, start):
    def note(ids):
        with cache.acquire(0, ids):
            order.append(ids)

    order = []
    with cache.acquire(0, [0]):
        large = start(note, [1, 2, 3])
        assert is_blocked(large)
        small = start(note, [0])
        assert is_blocked(small)
    small.result(PATIENCE)
    assert order == [[1, 2, 3], [0]]


def test_a_thread_that_pins_another_layer_does_not_queue(cache, start):
    def nested():
        with cache.acquire(2, [0]):
            use(cache, 0, [4])

    with cache.acquire(0, [0]):
        large = start(use, cache, 0, [1, 2, 3])
        assert is_blocked(large)
        start(nested).result(slots._QUEUE_PATIENCE_SECONDS / 2)
    large.result(PATIENCE)


def test_a_holder_may_wait_for_a_thread_that_queues(cache, start, monkeypatch):
    monkeypatch.setattr("llama_convert.loader.experts.slots._QUEUE_PATIENCE_SECONDS", 0.05)
    with cache.acquire(0, [0]):
        large = start(use, cache, 0, [1, 2, 3])
        assert is_blocked(large)
        start(use, cache, 0, [4]).result(PATIENCE)
    large.result(PATIENCE)


def test_it_works_where_no_thread_can_start(cache, monkeypatch):
    monkeypatch.setattr("llama_convert.loader.experts.slots.start_thread", lambda function: False)
    cache.prefetch(0, [1])
    use(cache, 0, [1, 2, 3])
    use(cache, 0, [4, 5])
    assert (cache.stats.hits, cache.stats.misses) == (1, 4)


@pytest.mark.parametrize(
    "plans",
    [
        [((0, [0]), (0, [2, 3])), ((0, [1]), (0, [4, 5]))],
        [((0, [0, 1]), (2, [2, 3])), ((2, [0, 1]), (0, [2, 3]))],
    ],
    ids=["one layer", "two layers"],
)
def test_one_of_two_threads_that_wait_for_each_other_gives_up(cache, start, plans):
    barrier = threading.Barrier(2)

    def work(outer, inner):
        with cache.acquire(*outer):
            barrier.wait(PATIENCE)
            use(cache, *inner)

    errors = [future.exception(PATIENCE) for future in [start(work, *plan) for plan in plans]]
    assert {type(error) for error in errors} == {RuntimeError, type(None)}


def test_pins_left_by_an_ended_thread_are_an_error_not_a_hang(cache):
    block = cache.acquire(0, [0, 1, 2])
    thread = threading.Thread(target=block.__enter__)
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError, match="too few for 1 experts beside the 3"):
        use(cache, 0, [3])
    block.__exit__(None, None, None)
    use(cache, 0, [3])


def test_close_wakes_waiters_and_outlasts_reads(cache, disk, start):
    with cache.acquire(0, [0, 1, 2]) as slots:
        stack, waiting = cache.weights(0)["l.0.experts.up"], start(use, cache, 0, [3])
        disk.faults = {(2, 1): "stall"}
        cache.prefetch(2, [1])
        assert is_blocked(waiting)
        closing = start(cache.close)
        with pytest.raises(ValueError, match="closed"):
            waiting.result(PATIENCE)
        assert is_blocked(closing)
        disk.resume.set()
        closing.result(PATIENCE)
        assert (stack[slots[2]] == 2).all()
    assert cache.stats.misses == 3
    for call in (lambda: use(cache, 0, [0]), lambda: cache.prefetch(0, [0])):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_no_thread_or_file_outlives_a_cache(path, closed):
    def running():
        return set(sys._current_frames())

    before = running()
    cache = ExpertCache(path, slots=3)
    use(cache, 0, [1, 2, 3])
    threads = running() - before
    if closed:
        cache.close()
    else:
        del cache
    deadline = time.monotonic() + PATIENCE
    while running() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    gc.collect()
    assert threads
    assert not running() - before
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_it_works_after_the_main_thread_has_ended(path):
    program = """
import sys, threading
from llama_convert.loader import ExpertCache
cache = ExpertCache(sys.argv[1], slots=2)
def work():
    threading.main_thread().join()
    with cache.acquire(0, [5]) as slots:
        print(cache.weights(0)["l.0.experts.up"][slots[0]].max())
threading.Thread(target=work).start()
"""
    output = subprocess.check_output([sys.executable, "-c", program, path], timeout=PATIENCE)
    assert float(output) == 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_forgets_other_threads_reads_and_pins(cache, disk, start):
    skip_unless_children_can_thread()
    disk.faults = {(0, 1): "stall"}
    reading = start(use, cache, 0, [1])
    assert disk.stalled.wait(PATIENCE)
    with cache.acquire(0, [0]) as slots:
        if not (child := os.fork()):
            try:
                signal.alarm(PATIENCE)
                disk.faults = {}
                for ids in ([1], [2, 3], [4, 5]):
                    use(cache, 0, ids)
                assert_holds(cache, 0, [0], slots)
                cache.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    disk.resume.set()
    reading.result(PATIENCE)
    use(cache, 0, [0, 1, 2])


@posix_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_every_slot_usable(cache):
    rng, interrupts = np.random.default_rng(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in rng.uniform(1e-6, 4e-4, 1500):
            ids = rng.integers(4, size=(20, 2))
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for pair in ids:
                    use(cache, 0, pair)
                    cache.prefetch(2, 2 * pair)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupts > 100
    for layer in LAYERS:
        use(cache, layer, [5, 6, 7])
        use(cache, layer, [0, 1, 2])
