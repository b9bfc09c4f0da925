"""The torchrun example on two nodes, over loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import ROOT, STARTED, finish


def start_nodes(folder, workers):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for node in range(2):
        place = (
            "--nnodes=2",
            f"--node-rank={node}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        )
        example = ROOT / "examples/distributed.py", folder, f"--workers={workers}", "--epochs=2"
        STARTED.append(
            subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *place, *example],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    return STARTED[-2:]


def test_workers_killed_on_one_rank_change_no_weight(tmp_path):
    clean = [finish(node)[0] for node in start_nodes(tmp_path / "clean", 0)]
    assert float(clean[0].split("accuracy ")[-1].split()[0]) > 0.8
    assert clean[0].split()[-1] == clean[1].split()[-1]

    nodes, seen = start_nodes(tmp_path / "faulty", 2), {}
    while nodes[1].poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(nodes[1].pid).children(recursive=True):
                # Not while it starts: five failed starts in a row would end the pool.
                old = time.monotonic() - seen.setdefault(process, time.monotonic()) > 0.3
                if old and process.name() == "steady-worker0":
                    process.kill()
        time.sleep(0.05)
    assert [finish(node)[0] for node in nodes] == clean
    logs = Path(os.environ["STEADYLOADER_LOG_DIR"]).iterdir()
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert {r["rank"] for r in records if r.get("cause") == "crash"} == {1}
