"""Two torchrun agents share an imported graph. One is killed, and the other finishes the epoch."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from steadyloader import import_graph
from tests.log.logbook import run
from tests.support import PYTHONPATH, STARTED, finish, wait_for

SCRIPT = """
import os, pathlib, time, torch, torch.distributed as dist
checkpoint = pathlib.Path("checkpoint.pt")
if os.environ["WORLD_SIZE"] == "1" and not checkpoint.exists():
    time.sleep(600)  # The other agent is late. The launcher restarts this script when it comes.
from steadyloader import SteadyLoader, open_graph

dist.init_process_group("gloo")
world, trained = dist.get_world_size(), []
options = dict(batch_size=10, shuffle=True, shard=True, num_workers=1, name="train")
loader = SteadyLoader(open_graph("graph"), [2], "user", **options)
if checkpoint.exists():
    state, trained = torch.load(checkpoint)
    loader.load_state_dict(state)
for step, batch in enumerate(loader, start=1):
    if step == 11 and os.environ["AGENT"] == "1":
        pathlib.Path("halfway").touch()
        time.sleep(600)
    own = batch["user"].raw_id[: batch["user"].batch_size].tolist()
    dist.all_gather_object(seeds := [None] * world, own)
    trained += sum(seeds, [])
    if step % 4 == 0 and dist.get_rank() == 0:
        torch.save((loader.state_dict(), trained), checkpoint)
print(trained)
dist.destroy_process_group()
"""


def start_agent(folder, number, port):
    own = {name: folder / f"{name}{number}" for name in ("logs", "tmp")}
    own["tmp"].mkdir()
    env = {"STEADYLOADER_LOG_DIR": own["logs"], "TMPDIR": own["tmp"], "AGENT": str(number)}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PYTHONPATH}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    waits = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=6"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
    command += "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"
    command += f"--rdzv-conf=is_host={1 - number},{waits}", "--local-addr=127.0.0.1", "train.py"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    STARTED.append(subprocess.Popen(command, cwd=folder, env={**os.environ, **env}, **pipes))
    return STARTED[-1]


def test_one_agent_finishes_the_epoch_of_two(tmp_path):
    users = [f"user {n}" for n in range(401)]
    pq.write_table(pa.table({"a": users, "b": users[::-1]}), table := tmp_path / "knows.parquet")
    knows = {"path": table, "source": "a", "target": "b"}
    import_graph(tmp_path / "graph", edges={("user", "knows", "user"): knows})
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    survivor, victim = (start_agent(tmp_path, number, port) for number in range(2))
    wait_for((tmp_path / "halfway").exists, seconds=150)
    for process in psutil.Process(victim.pid), *psutil.Process(victim.pid).children():
        process.kill()
    finish(victim, -9)
    assert Counter(json.loads(finish(survivor)[0].replace("'", '"'))) == Counter(users)

    report = run("report", tmp_path / "logs0", tmp_path / "logs1").prose
    first, second = report.split("Run 2 of 2")
    assert (
        "train.py, 2 ranks" in first and "was killed" in first and "died of an exception" in first
    )
    assert "resumed epoch 0 with the 241 seeds that 2 ranks had left" in second
    assert "ended cleanly" in second
