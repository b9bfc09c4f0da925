"""PyG's names after `install()`. tests/cli/test_run_command.py has it in real scripts."""

import inspect
import os
import sys
import types
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
import torch_geometric
import torch_geometric.loader as pyg
from lightning.pytorch.utilities.data import _update_dataloader
from torch_geometric.data.lightning import LightningLinkData, LightningNodeData
from torch_geometric.nn import GraphSAGE

import steadyloader
from steadyloader import HGTSampler, SteadyLinkLoader, SteadyLoader, SteadySampler
from steadyloader._loaders import install
from tests.graphs import WRITES, assert_faithful, assert_same, papers, ring
from tests.loaders.replaced import epoch_with_a_death, kill_a_worker, replaced, restore  # noqa: F401
from tests.support import incidents
from tests.versions import PYG_2_6

pl = pytorch_lightning if PYG_2_6 else lightning  # whichever PyG's data modules are built on
pytestmark = pytest.mark.filterwarnings(f"ignore:::{pl.__name__}", "ignore:pin_memory=True has no")


@pytest.mark.parametrize("stock", install.REPLACEMENTS)
def test_each_replacement_has_the_arguments_and_the_relatives_of_pygs(stock):
    ours = install.REPLACEMENTS[stock]
    theirs, own = (
        [p for p in inspect.signature(cls).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        for cls in (stock, ours)
    )
    own = [p for p in own if not (PYG_2_6 and p.name == "sample_direction")]
    assert [p.name for p in own] == [p.name for p in theirs]
    assert all(p.default in (p.empty, q.default) for p, q in zip(theirs, own, strict=True))
    for other, its_replacement in install.REPLACEMENTS.items():
        related = issubclass(stock, other)
        assert issubclass(ours, other) == issubclass(ours, its_replacement) == related


def test_pygs_own_modules_have_the_replacements(replaced):
    from torch_geometric.loader.neighbor_loader import NeighborLoader
    from torch_geometric.sampler.neighbor_sampler import NeighborSampler

    assert (NeighborLoader, NeighborSampler) == (SteadyLoader, SteadySampler)
    assert pyg.NeighborSampler is not SteadySampler  # That is another class, an old loader.
    data, model = ring(), GraphSAGE(2, 4, num_layers=2).eval()
    scores = model.inference(pyg.NeighborLoader(data, [-1], batch_size=16))
    assert torch.allclose(scores, model(data.x, data.edge_index), atol=1e-4)


def generic_loaders(data, **options):
    """Each with the public loader that must give the same batches."""
    options |= {"batch_size": 20, "seed": 3}
    sampler, links = SteadySampler(data, [3, 2]), (WRITES, data[WRITES].edge_index[:, :200])
    return [
        (
            pyg.NodeLoader(data, sampler, "paper", **options),
            SteadyLoader(data, [3, 2], "paper", batch_size=20, seed=3),
        ),
        (
            pyg.LinkLoader(data, sampler, links, neg_sampling="binary", **options),
            SteadyLinkLoader(data, [3, 2], links, neg_sampling="binary", batch_size=20, seed=3),
        ),
        (
            pyg.HGTLoader(data, [8, 8], "paper", **options),
            SteadyLoader(
                data,
                None,
                "paper",
                neighbor_sampler=HGTSampler(data, [8, 8]),
                batch_size=20,
                seed=3,
            ),
        ),
    ]


def test_the_other_loaders_are_supervised(replaced):
    for loader, twin in generic_loaders(papers(), num_workers=2):
        with loader:
            assert_same(epoch_with_a_death(loader), list(twin))


def test_lightning_can_rebuild_the_other_loaders(replaced):
    for loader, twin in generic_loaders(papers()):
        rebuilt = _update_dataloader(loader, torch.utils.data.SequentialSampler(range(200)))
        assert type(rebuilt) is type(loader)
        assert_same(list(rebuilt), list(twin))


def test_a_subclass_keeps_its_methods_and_its_attributes(replaced):
    class Tagging(pyg.NodeLoader):
        def __init__(self, data, **options):
            super().__init__(data, torch_geometric.sampler.NeighborSampler(data, [2]), **options)
            self.num_neighbors = "not the sampler's"

        def filter_fn(self, out):
            batch = super().filter_fn(out)
            batch.pid = os.getpid()
            return batch

    with Tagging(data := ring(), batch_size=10, num_workers=1) as loader:
        batches = list(loader)
    assert len(batches) == 4 and os.getpid() not in {batch.pid for batch in batches}
    assert_faithful(batches[0], data)


def test_a_librarys_own_loader_is_told_of_supervise(replaced):
    data = ring()
    inner = pyg.NodeLoader(data, SteadySampler(data, [2], time_attr="y"))

    def collate(nodes):  # as RelBench's does
        seeds = torch_geometric.sampler.NodeSamplerInput(*[torch.tensor(nodes)] * 3)
        return inner.filter_fn(inner.node_sampler.sample_from_nodes(seeds))

    with pytest.warns(UserWarning, match="steadyloader.supervise") as caught:
        batches = list(torch.utils.data.DataLoader(range(40), 10, collate_fn=collate))
    assert (len(caught), len(batches)) == (1, 4)


@pytest.mark.skipif(PYG_2_6, reason="PyG 2.7 added it")
def test_pygs_bidirectional_sampler_runs_on_ours(replaced):
    sampler = torch_geometric.sampler.BidirectionalNeighborSampler(ring(), [-1])
    assert isinstance(sampler.backward_sampler, steadyloader.SteadySampler)
    (batch,) = pyg.NodeLoader(ring(), sampler, torch.tensor([10]))
    assert sorted(batch.n_id.tolist()) == list(range(7, 14))
    assert torch.equal(batch.n_id[batch.edge_index], ring().edge_index[:, batch.e_id])


def test_an_option_that_we_lack_is_an_error(replaced):
    with pytest.raises(TypeError, match="time_attr"):
        pyg.HGTLoader(papers(), [4], "paper", time_attr="year")
    with pytest.raises(TypeError, match="node_sampler must be a PyG sampler"):
        pyg.NodeLoader(ring(), [2])
    remote = type("DistNeighborSampler", (), {"__module__": "torch_geometric.distributed.any"})
    with pytest.raises(NotImplementedError, match="DistNeighborSampler samples over RPC"):
        pyg.LinkLoader(ring(), remote())


def test_it_says_once_what_it_replaced_and_what_it_came_too_late_for(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {"PYTHONPATH": "/mine"})
    monkeypatch.setattr(install, "MAX_LISTED", 1000)  # Other tests have imported these names.
    monkeypatch.setitem(sys.modules, "early", early := types.ModuleType("early"))
    early.Loader = pyg.NeighborLoader
    early.Mine = type("Mine", (pyg.LinkLoader,), {"__module__": "early"})
    early.loader = pyg.NodeLoader(ring(), SteadySampler(ring(), [1]))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            steadyloader.install()
            steadyloader.install()
        assert pyg.NeighborLoader is SteadyLoader
    finally:
        restore()
    (warning,) = caught
    assert warning.filename == __file__
    for part in "too late for", "early.Loader", "early.Mine", "a NodeLoader that was built":
        assert part in str(warning.message)
    (line,) = capsys.readouterr().err.splitlines()
    assert all(stock.__name__ in line for stock in install.REPLACEMENTS)
    assert os.environ["PYTHONPATH"].split(os.pathsep)[1:] == ["/mine"]


class Recorder(pl.LightningModule):
    def __init__(self, kills):
        super().__init__()
        self.weight, self.kills = torch.nn.Parameter(torch.ones(1)), kills
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch)
        if self.kills and len(self.trained) == 2:
            kill_a_worker(self.trainer.train_dataloader)
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("links", [False, True], ids=["LightningNodeData", "LightningLinkData"])
def test_lightnings_data_modules_give_the_same_batches_after_a_death(replaced, tmp_path, links):
    data = papers()
    edges = data[WRITES].edge_index

    def fit(workers):
        options = {"num_neighbors": [3, 2], "batch_size": 10, "num_workers": workers}
        options["eval_loader_kwargs"] = {"num_neighbors": [1], "batch_size": 20}
        if links:
            train, val = (WRITES, edges[:, :120]), (WRITES, edges[:, 120:160])
            module = LightningLinkData(
                data, train, input_val_edges=val, neg_sampling="binary", **options
            )
        else:
            train, val = ("paper", torch.arange(120)), ("paper", torch.arange(120, 160))
            module = LightningNodeData(data, train, input_val_nodes=val, **options)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=2, barebones=True, default_root_dir=tmp_path
        )
        torch.manual_seed(0)
        trainer.fit(model := Recorder(kills=workers > 0), module)
        # The worker that is killed may still be starting, since each epoch has new ones.
        deaths = (incidents(trainer.train_dataloader, cause) for cause in ("crash", "start_failed"))
        assert sum(map(len, deaths)) == (workers > 0)
        trainer.train_dataloader.close()
        trainer.val_dataloaders.close()
        return model.trained, model.validated

    trained, validated = fit(workers=2)
    assert_same([trained, validated], list(fit(workers=0)))
    assert (len(trained), len(validated)) == (24, 4)
    assert [len(b[0]["paper"].num_sampled_nodes) for b in (trained, validated)] == [3, 2]
    assert_faithful(trained[-1], data)
