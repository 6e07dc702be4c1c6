"""Conversions on a real Dask cluster of processes, on loopback."""

import os
import signal
import sys

import numpy as np
import pytest

from llama_convert.convert import convert

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster:
        yield cluster


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Named relatively, while the workers have another working directory."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    np.savez("in.npz", **{f"w{i}": rng.random((2048, 1024), np.float32) for i in range(6)})
    return "in.npz"


def test_the_command_gives_the_same_bytes_on_a_cluster(cluster, source, tmp_path, cli):
    options = ["--dtype", "q8_0", "--layout", "avx2"]
    cli(source, "local.bin", *options)
    with distributed.Client(cluster) as client, distributed.get_task_stream(client) as stream:
        result = cli(source, "remote.bin", *options, "--scheduler", cluster.scheduler_address)
    assert result.exit_code == 0 and stream.data
    assert (tmp_path / "remote.bin").read_bytes() == (tmp_path / "local.bin").read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_worker_is_killed_in_the_middle_of_a_job(cluster, source, tmp_path):
    marker = str(tmp_path / "killed")

    def arm():
        from llama_convert.native import system

        write_at, writes = system.write_at, []

        def write_or_die(fd, data, offset):
            writes.append(offset)
            if len(writes) == 3:
                write_at(fd, data[: data.size // 2], offset)
                open(marker, "a").close()
                os.kill(os.getpid(), signal.SIGKILL)
            write_at(fd, data, offset)

        system.write_at = write_or_die

    convert(source, "local.bin")
    with distributed.Client(cluster) as client:
        client.run(arm, workers=sorted(client.nthreads())[:1])
        convert(source, "remote.bin", executor=client.get_executor(pure=False))
    assert os.path.exists(marker)
    assert (tmp_path / "remote.bin").read_bytes() == (tmp_path / "local.bin").read_bytes()
