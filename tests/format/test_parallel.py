import _thread
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_convert.format.parallel import run_jobs


@pytest.mark.parametrize("allowed", [0, 1, 4])
def test_results_come_in_order_on_the_threads_that_there_are(monkeypatch, allowed):
    def limited(*arguments, start=_thread.start_new_thread):
        if not next(turns, False):
            raise RuntimeError("can't start new thread")
        return start(*arguments)

    def square(number):
        threads.add(threading.get_ident())
        time.sleep(0.001 * (number % 3))
        return number**2

    turns, threads, results = iter([True] * allowed), set(), []
    monkeypatch.setattr(_thread, "start_new_thread", limited)
    run_jobs(square, range(40), results.append, workers=4)
    assert results == [number**2 for number in range(40)]
    assert (threading.get_ident() in threads) == (allowed == 0)
    assert min(allowed, 2) <= len(threads) <= max(allowed, 1)


@pytest.mark.parametrize("on_executor", [False, True])
def test_a_failure_ends_the_run_once_running_jobs_have(on_executor):
    def job(number):
        if number == 0:
            assert second_began.wait(20)
            raise ValueError("the first failed")
        second_began.set()
        time.sleep(0.05)
        finished.append(number)

    second_began, finished = threading.Event(), []
    with ThreadPoolExecutor(2) as executor:
        with pytest.raises(ValueError, match="the first failed"):
            run_jobs(job, range(100), workers=2, executor=executor if on_executor else None)
        at_the_end = list(finished)
    time.sleep(0.06)
    assert 1 in at_the_end
    assert finished == at_the_end


@pytest.mark.skipif(os.name != "posix", reason="needs a timer's signal")
def test_ctrl_c_at_any_moment_is_all_that_is_raised():
    interrupts = 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-6, 1e-3, 400):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                run_jobs(abs, range(10**9), workers=3)
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupts == 400


def test_state_is_saved_after_the_main_thread_and_at_exit(tmp_path):
    program = """
import atexit, sys, threading
import numpy as np
from llama_convert import native
from llama_convert.loader import load_state, save_state
native.usable_cores = lambda: 3
def save():
    save_state({"kv": np.ones(5 << 20, np.int32)}, sys.argv[1])
    print(load_state(sys.argv[1])["kv"].sum())
atexit.register(save)
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
"""
    command = [sys.executable, "-c", program, tmp_path / "state.bin"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == ([str(5 << 20)] * 2, "")
