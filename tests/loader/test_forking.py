"""A child that is forked while another thread is at work inherits no lock that is held."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers

from llama_convert.convert import convert
from llama_convert.format.atomic import publishing
from llama_convert.loader import load, matmul
from llama_convert.loader.torch import load_model
from llama_convert.loader.variants import cache
from support.forking import skip_unless_children_can_thread
from support.packed_files import stored, write_model
from support.tiny_models import tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
_HUNG_SECONDS = 60

USE_OPENMP_THEN_FORK = f"""
import os, signal, sys, torch
from llama_convert.loader.torch import load_model
torch.set_num_threads(2)
model = load_model(sys.argv[1])
def work():
    assert (torch.ones(1 << 20) + 1).sum() == 2 << 20
    return model(torch.arange(8)[None]).logits
wanted = work()
if not (child := os.fork()):
    signal.alarm({_HUNG_SECONDS})
    os._exit(not torch.equal(work(), wanted))
assert torch.equal(work(), wanted) and torch.get_num_threads() == 2
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(autouse=True)
def can_fork():
    skip_unless_children_can_thread()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("llama"))
    convert(folder, folder / "model.bin", dtype="q8_0")
    return folder / "model.bin"


def in_child(function):
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HUNG_SECONDS)
            function()
            status = 0
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


class Pause:
    """Stops the thread that `during` starts, wherever that calls this. Others pass."""

    def __init__(self):
        self._reached, self._resumed = threading.Event(), threading.Event()

    def __call__(self):
        if threading.current_thread() is self._thread:
            self._reached.set()
            self._resumed.wait()

    @contextmanager
    def during(self, function):
        self._thread = threading.Thread(target=function)
        self._thread.start()
        try:
            assert self._reached.wait(_HUNG_SECONDS)
            yield
        finally:
            self._resumed.set()
            self._thread.join()


def test_during_a_load_into_torch(llama, monkeypatch):
    def pausing(*arguments, build=transformers.LlamaModel.post_init):
        pause()
        build(*arguments)

    def load_too():
        assert transformers.logging.get_verbosity() < logging.CRITICAL
        assert load_model(llama)(torch.arange(3)[None]).logits.isfinite().all()

    pause = Pause()
    monkeypatch.setattr(transformers.LlamaModel, "post_init", pausing)
    with pause.during(lambda: load_model(llama)):
        in_child(load_too)


def test_during_an_import(tmp_path, monkeypatch):
    def import_too():
        assert import_module("slow_package").part.VALUE == import_module("slow_package").LAST

    (package := tmp_path / "slow_package").mkdir()
    (package / "part.py").write_text("VALUE = 1")
    (package / "__init__.py").write_text("import sys, slow_package.part\nsys.pause()\nLAST = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "pause", pause := Pause(), raising=False)
    with pause.during(import_too):
        in_child(import_too)


def test_during_a_check(tmp_path, expected, monkeypatch):
    def pausing(*arguments):
        pause()
        check(*arguments)

    def take_all():
        assert stored(model) == expected

    model, pause = load(write_model(tmp_path / "a.bin", "avx2"), "avx2", prefetch="none"), Pause()
    check = model._container.check_piece
    monkeypatch.setattr(model._container, "check_piece", pausing)
    with pause.during(take_all):
        in_child(take_all)


def test_during_products(path):
    def multiply():
        np.testing.assert_array_equal(matmul(x, weights, threads=3), wanted)

    def keep_multiplying():
        while not done.is_set():
            multiply()

    x, weights, done = np.ones((64, 1024), np.float32), load(path)["large"], threading.Event()
    wanted = matmul(x, weights, threads=1)
    (thread := threading.Thread(target=keep_multiplying)).start()
    try:
        for _ in range(20):
            in_child(multiply)
    finally:
        done.set()
        thread.join()


def test_a_child_keeps_no_lock_on_a_file(tmp_path):
    """As a process pool's workers would, for as long as they outlive a killed conversion."""
    lock, (started, start), (ended, end) = str(tmp_path / "lock"), os.pipe(), os.pipe()
    with cache.turn_to_build(lock, "absent", 0), publishing(tmp_path / "out", 1) as partial:
        os.link(partial.path, tmp_path / "partial")
        if not (child := os.fork()):
            os.write(start, b".")
            os._exit(len(os.read(ended, 1)))
        os.read(started, 1)
        before = [cache.is_in_use(path) for path in (lock, tmp_path / "partial")]
    after = [cache.is_in_use(path) for path in (lock, tmp_path / "partial")]
    os.write(end, b".")
    os.waitpid(child, 0)
    for fd in (started, start, ended, end):
        os.close(fd)
    assert (before, after) == ([True, True], [False, False])


def test_after_the_parent_has_used_openmp(llama):
    subprocess.run([sys.executable, "-c", USE_OPENMP_THEN_FORK, llama], check=True)
