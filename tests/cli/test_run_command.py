"""`steadyloader run` and `install()`, in scripts that mention neither where they can."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.log.logbook import run
from tests.support import PYTHONPATH, ROOT, STARTED, finish

RUN = sys.executable, "-m", "steadyloader", "run"
SAID = "steadyloader: replaced PyG's NeighborLoader, "


def start(folder, *command, path=(), **files):
    for name, source in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, PYTHONPATH]))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    STARTED.append(subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes))
    return STARTED[-1]


@pytest.mark.parametrize(
    "target, ending, status",
    [
        (["sub/show.py"], "", 0),
        (["sub/show.py"], "sys.exit(7)", 7),
        (["sub/show.py"], "raise KeyError('mine')", 1),
        (["sub/show.py"], "os.kill(os.getpid(), 15)", -signal.SIGTERM),
        (["-m", "sub.show"], "sys.exit('a message')", 1),
    ],
)
def test_a_script_cannot_tell_it_from_python(tmp_path, target, ending, status):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "sitecustomize.py").write_text("import sys; sys.theirs = 'ran'")
    (tmp_path / "sub" / "show.py").write_text(
        "import os, sys, __main__\n"
        "print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags)\n"
        "print(vars(__main__) is globals(), sys.theirs, 'torch' in sys.modules)\n" + ending
    )
    words, path = [*target, "--", "-h", "a b", "-m", "--version"], [tmp_path / "sub"]
    python = sys.executable, "-u", "-O"  # Without -u, the signal would lose the output.
    out, err = finish(start(tmp_path, *python, *RUN[1:], *words, path=path), status)
    said, _, rest = err.partition("\n")
    assert said.startswith(SAID) and out.endswith("True ran False\n")
    assert (out, rest) == finish(start(tmp_path, *python, *words, path=path), status)


def test_mistakes_are_named(tmp_path):
    assert run("run", "no.py") == (1, "", "steadyloader: no.py: No such file or directory\n")
    output = run("run")
    assert output.status == 2 and "run needs a script" in output.err
    _, err = finish(start(ROOT, sys.executable, "-E", *RUN[1:], "README.md"), 1)
    assert "cannot work under python -E" in err


LIBRARY = """
    import os
    import torch_geometric
    from torch_geometric.loader import NeighborLoader

    class Tagging(NeighborLoader):
        def filter_fn(self, out):
            from torch_geometric.sampler import NeighborSampler

            batch = super().filter_fn(out)
            inner = torch_geometric.loader.NodeLoader(batch, NeighborSampler(batch, [1]))
            assert isinstance(self, NeighborLoader) and len(inner([0]).n_id) == 2
            batch.pid = os.getpid()
            return batch
"""
GRAPH = """
    import torch
    from torch_geometric.data import Data

    torch.manual_seed(0)
    targets = torch.arange(200).repeat(5)
    sources = (targets + torch.randint(1, 200, (1000,))) % 200
    data = Data(x=torch.randn(200, 4), edge_index=torch.stack([sources, targets]))
"""


@pytest.mark.slow
def test_relbenchs_tasks_give_the_same_batches_after_a_death(tmp_path):
    out, err = finish(start(tmp_path, *RUN, ROOT / "tests/loaders/relbench_tasks.py"))
    assert out == "entity: the same batches\nrecommendation: the same batches\n"
    assert err.count(SAID) == 1 and err.count("killed by SIGKILL") == 2, err
    assert "without supervision" not in err, err


@pytest.mark.slow
def test_an_unedited_script_is_supervised_and_its_workers_have_the_same_classes(tmp_path):
    train = """
        import os, signal, time
        import torch
        from graph import data
        from library import Tagging

        loader = Tagging(data, [3], batch_size=10, shuffle=True, num_workers=2)
        torch.manual_seed(1)
        batches = iter(loader)
        first = next(batches)
        os.kill(first.pid, signal.SIGKILL)
        while not loader.stats().restarts:
            time.sleep(0.01)
        found = [first, *batches]
        assert os.getpid() not in [batch.pid for batch in found]
        torch.manual_seed(1)
        expected = Tagging(data, [3], batch_size=10, shuffle=True)
        print(sum(a.n_id.equal(b.n_id) for a, b in zip(found, expected)))

        import steadyloader
        steadyloader.install()
    """
    script = start(tmp_path, *RUN, "train.py", train=train, library=LIBRARY, graph=GRAPH)
    out, err = finish(script)
    assert out == "20\n" and err.count(SAID) == 1 and "Warning" not in err, err


@pytest.mark.slow
@pytest.mark.parametrize(
    "first", ["from steadyloader import SteadyLoader", "import steadyloader._compat.pyg"]
)
def test_the_script_may_import_steadyloader_first(tmp_path, first):
    train = f"{first}\nimport torch_geometric\nprint(torch_geometric.loader.NodeLoader.__name__)"
    assert finish(start(tmp_path, *RUN, "train.py", train=train))[0] == "SteadyNodeLoader\n"


def test_only_the_call_installs_and_a_spawned_child_inherits_it(tmp_path):
    train = """
        import multiprocessing
        import torch_geometric

        def show():
            print(torch_geometric.loader.NeighborLoader.__name__, flush=True)

        if __name__ == "__main__":
            from steadyloader import *
            show()
            install()
            show()
            (child := multiprocessing.get_context("spawn").Process(target=show)).start()
            child.join()
    """
    out, err = finish(start(tmp_path, sys.executable, "train.py", train=train))
    assert out.split() == ["NeighborLoader", "SteadyLoader", "SteadyLoader"]
    assert err.count(SAID) == 1 and "Warning" not in err, err


TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
TORCHRUN += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher, strategy",
    [
        (RUN, "ddp"),
        (RUN, "ddp_spawn"),
        ((*TORCHRUN, *RUN[1:]), "ddp"),
        ((*TORCHRUN, "--no-python", *RUN), "ddp"),
    ],
    ids=["ddp", "ddp_spawn", "torchrun", "torchrun-no-python"],
)
def test_every_rank_is_supervised(tmp_path, launcher, strategy):
    train = """
        import pathlib, sys
        import lightning, torch
        from torch_geometric.data.lightning import LightningNodeData
        from graph import data

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                assert len(self.trainer.train_dataloader.stats().worker_pids) == 1
                with open(f"rank{self.global_rank}", "a") as file:
                    print(*batch.n_id[: batch.batch_size].tolist(), file=file)
                return self.linear(batch.x).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        if __name__ == "__main__":
            options = {"num_neighbors": [3], "batch_size": 20, "num_workers": 1}
            module = LightningNodeData(data, torch.arange(200), **options)
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, barebones=True
            )
            trainer.fit(Model(), module)
    """
    finish(start(tmp_path, *launcher, "train.py", strategy, train=train, graph=GRAPH))
    seeds = [(tmp_path / f"rank{rank}").read_text().split() for rank in range(2)]
    assert len(seeds[0]) == 100 and sorted(map(int, seeds[0] + seeds[1])) == list(range(200))


def test_workers_and_watchdog_settings_reach_the_script_and_its_children(tmp_path):
    child = (
        "import os; print(os.environ['STEADYLOADER_WORKERS'], os.environ['STEADYLOADER_WATCHDOG'])"
    )
    (tmp_path / "parent.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    flags = "--workers=3", "--watchdog", "batch-timeout=7", "--watchdog=retry_on=OSError,mine.Away"
    output, _ = finish(start(tmp_path, *RUN, *flags, "parent.py", "--workers=9"))
    assert output == '3 {"batch_timeout": 7, "retry_on": "OSError,mine.Away"}\n'


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--watchdog=stall_timout=9", "the nearest is 'stall_timeout'"),
        ("--watchdog=on_stall=exit", "on_stall must be 'warn' or 'abort'"),
        ("--watchdog=retry_on=OSEror", "retry_on must have exception classes"),
        ("--watchdog=hedge", "expected a setting such as"),
        ("--workers=0", "not a whole number above 0"),
    ],
)
def test_a_bad_flag_is_refused_before_the_script_starts(flag, message):
    output = run("run", flag, "missing.py")
    assert output.status == 2 and message in output.err
