"""A kill at any moment of --force leaves the old output or the new one, after the next run."""

import gc
import itertools
import os
import shutil
import signal

import pytest

from llama_convert.convert import convert
from llama_convert.native import system
from support.forking import skip_unless_children_can_thread
from support.tiny_models import tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
TEMPLATE = "additional_chat_templates/tools.jinja"
TARGETS = {"model": "hf", "model.gguf": "gguf"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tiny_llama(tmp_path_factory.mktemp("llama"), seed=seed) for seed in range(2)]
    for seed, folder in enumerate(folders):
        (folder / TEMPLATE).parent.mkdir()
        (folder / TEMPLATE).write_text(f"{{{{ messages }}}} {seed}")
    return folders


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def killed_at(nth, function):
    """Run in a child that is killed before its nth change to a folder. Return whether it was."""
    skip_unless_children_can_thread()
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    gc.disable()  # a collection would copy every page of the parent's heap
    calls, status = itertools.count(), 1

    def tripping(call):
        def tripped(*arguments, **options):
            if next(calls) == nth:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return tripped

    try:
        for name in ("replace", "unlink", "rmdir"):
            setattr(os, name, tripping(getattr(os, name)))
        function()
        status = 0
    finally:
        os._exit(status)


class Replacement:
    """A folder with an old output in it, and the conversion that replaces that."""

    def __init__(self, models, tmp_path, name, size="200K"):
        self.folder, self._saved = tmp_path / "out", tmp_path / "saved"
        self.path, self._size, self.source = self.folder / name, size, models[1]
        self.folder.mkdir()
        convert(models[0], self.path, to=TARGETS[name], max_shard_size="200K")
        self.old = contents(shutil.copytree(self.folder, self._saved))
        self.run()
        self.new = contents(self.folder)

    def reset(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self._saved, self.folder)

    def run(self):
        to = TARGETS[self.path.name]
        convert(self.source, self.path, to=to, max_shard_size=self._size, force=True)

    def refused_run(self):
        with pytest.raises(FileNotFoundError):
            convert(self.folder / "absent" / "in.pth", self.path)

    def kill_midway(self, subfolder):
        """Stop with the first file moved into or out of the scratch folder's `subfolder`."""
        for nth in itertools.count():
            self.reset()
            assert killed_at(nth, self.run)
            if any(path.is_file() for path in self.folder.glob(f"**/{subfolder}/*")):
                return


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("size", ["200K", "300K"], ids=["same names", "other names"])
def test_a_kill_at_every_step(models, tmp_path, name, size):
    case, outcomes = Replacement(models, tmp_path, name, size), []
    for nth in itertools.count():
        case.reset()
        if not killed_at(nth, case.run):
            break
        case.refused_run()
        outcomes.append([case.old, case.new].index(contents(case.folder)))
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {0, 1})


@pytest.mark.parametrize("stage", ["old", "superseded"])
def test_a_kill_at_every_step_of_the_recovery(models, tmp_path, stage):
    case = Replacement(models, tmp_path, "model")
    case.kill_midway(stage)
    interrupted = shutil.copytree(case.folder, tmp_path / "interrupted")
    for nth in itertools.count():
        shutil.rmtree(case.folder)
        shutil.copytree(interrupted, case.folder)
        was_killed = killed_at(nth, case.refused_run)
        case.refused_run()
        assert contents(case.folder) == (case.old if stage == "old" else case.new)
        if not was_killed:
            break
    assert nth > 3


@pytest.mark.parametrize("name", TARGETS)
def test_an_interrupt_at_every_rename_keeps_the_old_output(models, tmp_path, monkeypatch, name):
    def interrupting(*paths, replace=system.replace):
        replace(*paths)
        if next(calls) == nth:
            raise KeyboardInterrupt

    case = Replacement(models, tmp_path, name)
    monkeypatch.setattr(system, "replace", interrupting)
    for nth in itertools.count():  # noqa: B007
        case.reset()
        calls = itertools.count()
        try:
            case.run()
            break
        except KeyboardInterrupt:
            assert contents(case.folder) == case.old
    assert nth > 6


def test_a_run_that_reads_the_output_finds_it_whole(models, tmp_path):
    case = Replacement(models, tmp_path, "model")
    case.kill_midway("superseded")
    convert(case.path, tmp_path / "back.bin")
    assert contents(case.folder) == case.new


@pytest.mark.parametrize("command", ["inspect", "diff"])
def test_a_report_on_the_output_finds_it_whole(cli, models, tmp_path, command):
    case = Replacement(models, tmp_path, "model")
    case.kill_midway("superseded")
    other = [case.source] if command == "diff" else []
    assert cli(command, case.path, *other).exit_code == 0
    assert contents(case.folder) == case.new


def test_recovery_neither_overwrites_nor_sweeps_when_a_name_was_taken(models, tmp_path):
    case = Replacement(models, tmp_path, "model.gguf")
    case.kill_midway("old")
    (hidden,) = case.folder.glob("*/old/*")
    (mine := case.folder / hidden.name).write_bytes(b"mine")
    case.refused_run()
    assert (mine.read_bytes(), hidden.exists()) == (b"mine", True)
    mine.unlink()
    case.refused_run()
    assert contents(case.folder) == case.old


@pytest.mark.skipif(os.name == "nt", reason="making links needs a privilege on Windows")
def test_recovery_follows_no_link(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "mine").touch()
    (scratch := tmp_path / "out" / ".a.0.llama-partial.d").mkdir(parents=True)
    scratch.with_suffix("").touch()
    (scratch / "old").symlink_to(elsewhere)
    with pytest.raises(FileNotFoundError):
        convert(tmp_path / "absent", tmp_path / "out")
    assert os.listdir(elsewhere) == ["mine"]
