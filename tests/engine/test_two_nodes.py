"""The distributed example on two nodes, over loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import PYTHONPATH, ROOT, STARTED, finish


def start_nodes(folder, workers, torchrun):
    """Without torchrun, which imports torch once more, the ranks get the variables that it sets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for node in range(2):
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PYTHONPATH}
        launcher = []
        if torchrun:
            launcher += "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"
            launcher += "--master-addr=127.0.0.1", f"--master-port={port}"
        else:
            env |= {"RANK": str(node), "WORLD_SIZE": "2"}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        example = ROOT / "examples/distributed.py", folder, f"--workers={workers}", "--epochs=1"
        STARTED.append(
            subprocess.Popen(
                [sys.executable, *launcher, *example],
                env={**os.environ, **env},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    return STARTED[-2:]


@pytest.mark.slow  # test_elastic_launch.py is the short test with a real process group.
@pytest.mark.parametrize("torchrun", [False, True])
def test_workers_killed_on_one_rank_change_no_weight(tmp_path, torchrun):
    clean = [finish(node)[0] for node in start_nodes(tmp_path / "clean", 0, torchrun)]
    assert float(clean[0].split("accuracy ")[-1].split()[0]) > 0.8
    assert clean[0].split()[-1] == clean[1].split()[-1]

    nodes, seen, killed = start_nodes(tmp_path / "faulty", 2, torchrun), {}, set()
    while nodes[1].poll() is None and len(killed) < 3:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(nodes[1].pid).children(recursive=True):
                old = time.monotonic() - seen.setdefault(process, time.monotonic()) > 0.1
                if old and process.name() == "steady-worker0":
                    process.kill()
                    killed.add(process)
        time.sleep(0.05)
    assert [finish(node)[0] for node in nodes] == clean
    logs = Path(os.environ["STEADYLOADER_LOG_DIR"]).iterdir()
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert {r["rank"] for r in records if r.get("cause") in ("crash", "start_failed")} == {1}
