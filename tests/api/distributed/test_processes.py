"""Runs in_each_process.py in two real processes, joined over loopback."""

import concurrent.futures
import socket

import pytest

from tests import processes


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.end_to_end
@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)], ids=["same_numbering", "ranks_swapped"])
def test_two_processes(ranks, tmp_path):
    port = _free_port()

    def run(process):
        arguments = process, ranks[process], port, tmp_path / "store"
        return processes.run(
            "-m", "tests.api.distributed.in_each_process", *arguments, GLOO_SOCKET_IFNAME="lo"
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("every check passed" in output for output in pool.map(run, range(2)))
