import ctypes
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from llama_convert import native
from llama_convert.loader.packed import matmul
from llama_convert.native import system
from support import reference
from support.forking import skip_unless_children_can_thread
from support.reference import assert_same_bits, random_weights


@pytest.fixture(scope="module")
def multiply():
    """Return a function that checks a product large enough for four threads."""
    weights = random_weights("q4_0", 1100, 1024)
    w = weights.packed(native.native_layout())
    x = np.random.default_rng(0).standard_normal((2, 1024), np.float32)
    x[1] *= np.float32(1e-36)  # its scales are subnormal
    expected = reference.matmul(x, weights)
    return lambda threads: assert_same_bits(matmul(x, w, threads=threads), expected)


class Calls(list):
    lateness = 0  # seconds by which the last member turns up after the work is done


@pytest.fixture
def team():
    """Lend matmul a stand-in for GOMP_parallel, and give the list of its calls."""
    calls = Calls()
    body_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(None, body_type, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def parallel(body, data, threads, flags):
        calls.append(threads)
        with ThreadPoolExecutor(3) as members:
            list(members.map(body, [data] * 3))
        time.sleep(calls.lateness)

    native.share_threads(ctypes.cast(parallel, ctypes.c_void_p).value)
    yield calls
    native.share_threads(0)


def in_child(function):
    skip_unless_children_can_thread()
    child = os.fork()
    if not child:
        status = 1
        try:
            signal.alarm(60)
            function()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_many_callers_at_once(multiply):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(multiply, [1, 2, 3, 4] * 5))


@pytest.mark.skipif(sys.platform != "linux", reason="reads threads' states in /proc")
def test_helpers_sleep_when_idle_and_wake_again(multiply):
    def naps_once_asleep(helper):
        for _ in range(2000):
            status = Path(f"/proc/self/task/{helper}/status").read_text()
            if "State:\tS" in status:
                return int(re.search(r"\nvoluntary_ctxt_switches:\t(\d+)", status)[1])
            time.sleep(0.005)
        raise AssertionError("the helper never slept")

    def watch():
        before = set(os.listdir("/proc/self/task"))
        multiply(2)
        (helper,) = set(os.listdir("/proc/self/task")) - before
        naps = naps_once_asleep(helper)
        time.sleep(0.05)
        assert naps_once_asleep(helper) == naps  # nothing wakes it but work
        multiply(2)
        assert naps_once_asleep(helper) > naps

    in_child(watch)


def test_any_number_of_threads_may_be_asked_for(multiply):
    for threads in (4, 2, 3, 10**6):
        multiply(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="stops a thread through a signal")
def test_a_product_does_not_wait_for_a_helper_that_never_runs(multiply):
    def with_a_stuck_helper():
        libc, before = ctypes.CDLL(None), set(os.listdir("/proc/self/task"))
        multiply(2)
        (helper,) = set(os.listdir("/proc/self/task")) - before
        libc.signal(signal.SIGUSR1, libc.pause)  # a handler that never returns
        while "State:\tS" not in Path(f"/proc/self/task/{helper}/status").read_text():
            time.sleep(0.005)
        assert libc.tgkill(os.getpid(), int(helper), signal.SIGUSR1) == 0
        for _ in range(3):
            multiply(2)

    in_child(with_a_stuck_helper)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_forked_child_starts_helpers_of_its_own(multiply):
    def count_helpers():
        before = len(os.listdir("/proc/self/task"))
        matmul(np.ones(576), random_weights("q8_0", 576, 576).packed("avx2"), threads=3)
        assert len(os.listdir("/proc/self/task")) == before  # small products stay on one thread
        multiply(3)
        assert len(os.listdir("/proc/self/task")) == before + 2

    multiply(4)
    in_child(count_helpers)


def test_a_shared_team_does_the_work(multiply, team):
    multiply(1)
    assert team == []
    multiply(2)
    assert team == [0]


def test_the_pool_stands_in_for_a_late_team(multiply, team):
    team.lateness = 0.05
    for _ in range(3):
        multiply(2)
    assert team == [0]
    assert native.team_is_resting()


def test_a_forked_child_drops_the_shared_team(multiply, team):
    def alone():
        multiply(2)
        assert team == []

    in_child(alone)


@pytest.mark.skipif(sys.platform != "linux", reason="calls glibc's fesetround")
def test_the_hosts_rounding_mode_is_neither_used_nor_changed(multiply):
    libm = ctypes.CDLL("libm.so.6")
    toward_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[os.uname().machine]
    one, ten = 1.0, 10.0
    nearest = one / ten
    assert libm.fesetround(toward_zero) == 0
    try:
        multiply(2)
        assert one / ten < nearest
    finally:
        libm.fesetround(0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity call")
def test_usable_cores_follows_affinity():
    allowed = os.sched_getaffinity(0)
    assert native.usable_cores() == min(len(allowed), system.cpu_quota() or len(allowed))
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert native.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
