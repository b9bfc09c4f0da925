"""`supervise` with the real accelerate, and each private API that it takes."""

import inspect
import json
import pickle
import socket
import sys

import pytest
import torch
from accelerate import Accelerator, data_loader
from torch.utils.data import DataLoader

from steadyloader import SteadyLoader, supervise
from steadyloader._compat import accelerate as private
from tests.datasets import Noisy
from tests.graphs import assert_faithful, assert_same, ring
from tests.support import run_script
from tests.versions import needs_generators_that_pickle


def prepared(loader, rank=0, **options):
    """What `accelerator.prepare` gives one of two processes."""
    Accelerator(cpu=True)
    torch.manual_seed(0)
    return data_loader.prepare_data_loader(loader, num_processes=2, process_index=rank, **options)


def test_accelerate_base_dataloader():
    assert type(private.inner_loader(prepared(DataLoader(range(4))))) is DataLoader
    assert private.inner_loader(DataLoader(range(4))) is None


def test_accelerate_fetch_batches_and_dl_state_dict():
    assert "self._fetch_batches(" in inspect.getsource(data_loader.DataLoaderDispatcher.__iter__)
    assert "self.dl_state_dict" in inspect.getsource(data_loader.DataLoaderAdapter.state_dict)


@pytest.mark.parametrize("seedable", [False, True])
def test_the_shard_the_device_and_the_end_of_the_epoch_are_kept(seedable):
    def run(wrap, **options):
        options |= {"use_seedable_sampler": seedable, "rank": 1}
        loader = wrap(prepared(DataLoader(range(30), 4, True), **options))
        return [(batch, loader.gradient_state.end_of_dataloader) for _ in "ab" for batch in loader]

    assert_same(got := run(supervise), run(lambda loader: loader))
    assert [ended for _, ended in got] == [False, False, False, True] * 2
    assert run(supervise, device=torch.device("meta"), put_on_device=True)[0][0].is_meta


@needs_generators_that_pickle
@pytest.mark.parametrize("dispatch", [False, True])
def test_a_prepared_loader_resumes_and_pickles(dispatch):
    def make():
        loader = DataLoader(Noisy(), 4, True)
        if dispatch:
            Accelerator(cpu=True)
            return supervise(
                data_loader.prepare_data_loader(
                    loader, torch.device("cpu"), put_on_device=True, dispatch_batches=True
                )
            )
        return supervise(prepared(loader))

    next(iter(loader := make())), list(loader)
    batches = iter(loader)
    next(batches), next(batches), next(iter(loader))
    state, rest = loader.state_dict(), list(batches)
    assert (state["epoch"], state["done"]) == (1, 2), "a peek has counted"
    resumed = pickle.loads(pickle.dumps(make()))
    assert supervise(resumed) is resumed and isinstance(resumed, DataLoader)
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)


def test_a_prepared_loader_of_ours_runs_its_own_stages_through_a_kill(tmp_path):
    data, trigger = ring(), tmp_path / "fault"

    def run(workers):
        def transform(batch):
            batch.noise = Noisy(trigger)[13][1]
            return batch

        options = {"batch_size": 5, "shuffle": True, "seed": 1, "transform": transform}
        with supervise(prepared(SteadyLoader(data, [1], num_workers=workers, **options))) as loader:
            assert loader.seed == 1
            return list(loader), loader.stats()

    expected, _ = run(0)
    trigger.touch()
    batches, stats = run(1)
    assert_same(batches, expected)
    assert_faithful(batches[0], data)
    assert len(batches) == 4 and not trigger.exists() and stats.restarts >= 1


@pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")
def test_a_stateful_loader_is_refused_by_name():
    StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    for loader in (
        StatefulDataLoader(range(4)),
        prepared(DataLoader(range(4)), use_stateful_dataloader=True),
    ):
        with pytest.raises(TypeError, match=r"StatefulDataLoader cannot be .* has state_dict\(\)"):
            supervise(loader)


def test_rebuilding_a_supervised_loader_warns():
    with pytest.warns(UserWarning, match=r"supervise\(accelerator.prepare\("):
        loader = Accelerator(cpu=True).prepare(supervise(DataLoader(range(8), 2)))
    with pytest.warns(UserWarning, match=r"supervise\(skip_first_batches\("):
        rest = data_loader.skip_first_batches(supervise(loader), 3)
    assert [batch.tolist() for batch in supervise(rest)] == [[6, 7]]


@pytest.mark.slow
def test_two_processes_keep_their_shards_when_a_worker_is_killed(tmp_path):
    source = """
    import json, os, signal, warnings
    import torch
    from accelerate import Accelerator
    from torch_geometric.loader import DataLoader
    from steadyloader import SteadyLoader, supervise
    from stress.digest import digest
    from tests.datasets import molecules
    from tests.graphs import ring

    warnings.filterwarnings("error", ".*supervis")
    accelerator = Accelerator(cpu=True)
    trigger = f"kill{accelerator.process_index}"

    def jitter(graph):
        if os.path.exists(trigger):
            os.remove(trigger)
            os.kill(os.getpid(), signal.SIGKILL)
        graph = graph.clone()
        graph.x = graph.x + torch.rand(1)
        return graph

    class Jittered:
        graphs = molecules()
        def __len__(self):
            return 80
        def __getitem__(self, at):
            return jitter(self.graphs[at])

    def run(kind, workers):
        torch.manual_seed(0)
        options = {"batch_size": 8, "shuffle": True, "num_workers": workers}
        if kind == "graphs":
            loader = DataLoader(Jittered(), **options)
        else:
            loader = SteadyLoader(ring(80), [2], transform=jitter, **options)
        loader, seen = supervise(accelerator.prepare(loader)), []
        for epoch in range(2):
            if workers and epoch:
                open(trigger, "w").close()
            for batch in loader:
                ids = batch.y if kind == "graphs" else batch.input_id
                everyones = accelerator.gather_for_metrics(ids).tolist()
                ended = accelerator.gradient_state.end_of_dataloader
                seen.append([everyones, digest(batch), ended])
        return seen, loader.stats().restarts

    runs = [[run(kind, 0), run(kind, 1)] for kind in ("graphs", "nodes")]
    json.dump(runs, open(f"rank{accelerator.process_index}.json", "w"))
    accelerator.end_training()
    """
    launch = "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    prefix = sys.executable, "-m", "torch.distributed.run", *launch, "--no_python"
    run_script(tmp_path, source, prefix=prefix, env={"GLOO_SOCKET_IFNAME": "lo"})
    for rank in range(2):
        runs = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert len(runs) == 2
        for (calm, _), (seen, restarts) in runs:
            assert seen == calm and restarts >= 1
            assert [ended for *_, ended in seen] == ([False] * 4 + [True]) * 2
            for epoch in seen[:5], seen[5:]:
                assert sorted(at for ids, *_ in epoch for at in ids) == list(range(80))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
