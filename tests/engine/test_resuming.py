import io
import itertools
import json
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torch_geometric.loader import PrefetchLoader

from steadyloader import SteadyLinkLoader, SteadyLoader, Watchdog
from stress.digest import digest
from tests.graphs import WRITES, assert_same, papers, ring
from tests.releases.samplers import SAMPLER_STATES, seeds_in
from tests.support import run_script, wait_for

FIXTURES = Path(__file__).parent.parent / "fixtures"
RELEASED = json.loads((FIXTURES / "state-v1.json").read_text())


def make(data=None, **changes):
    options = {"num_neighbors": [2, 2], "input_nodes": "paper", "batch_size": 16, "shuffle": True}
    return SteadyLoader(data or papers(), **{**options, "seed": 0, **changes})


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 10_000
    file.seek(0)
    return torch.load(file, weights_only=True)


def advanced(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return batches


def test_a_new_process_with_other_workers_goes_on_without_recomputing(tmp_path):
    loader = make(num_workers=1)
    list(loader)
    batches = advanced(loader, 5)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    source = """
        import torch
        from stress.digest import digest
        from tests.engine.test_resuming import make

        def count(batch):
            with open("computed", "a") as file:
                file.write(".")
            return batch

        from steadyloader import Watchdog
        loader = make(num_workers=3, transform=count, watchdog=Watchdog(hedge=False))
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
        print(*(digest(batch) for _ in range(2) for batch in loader))
    """
    assert run_script(tmp_path, source)[0].split() == [digest(b) for b in (*batches, *loader)]
    assert len((tmp_path / "computed").read_text()) == 8 + 13


def distributed(epoch):
    sampler = DistributedSampler(range(200), 2, 0)
    sampler.set_epoch(epoch)
    return make(sampler=sampler, shuffle=False)


def weighted(generator=None):
    return make(sampler=WeightedRandomSampler([1] * 200, 150, generator=generator), shuffle=False)


@pytest.mark.parametrize(
    "build",
    [
        lambda _: make(seed=None),
        lambda _: weighted(),
        lambda n: weighted(torch.Generator().manual_seed(n)),
        distributed,
        lambda _: SteadyLinkLoader(
            papers(), [2], WRITES, batch_size=99, shuffle=True, neg_sampling="binary"
        ),
    ],
    ids=["unseeded", "global-generator", "own-generator", "set_epoch", "links"],
)
def test_exactly_the_remaining_batches_come(build, workers):
    first, second = build(1), build(2)
    first.num_workers, second.num_workers = workers, 2 - workers
    rest = advanced(first, 3)
    state = stored(first.state_dict())
    second.load_state_dict(state)
    assert_same(list(second.state_dict().items())[:6], list(state.items())[:6])
    resumed = advanced(second, 1)
    third = build(3)
    third.load_state_dict(stored(second.state_dict()))
    expected = list(rest)[1:]
    assert_same([list(resumed), list(third)], [expected, expected])


@pytest.mark.parametrize("batches", [0, 13])
def test_a_state_between_epochs_resumes_with_a_whole_epoch(batches):
    first, second = make(), make()
    if batches:
        advanced(first, batches)
    second.load_state_dict(state := first.state_dict())
    assert (state["epoch"], state["done"]) == (batches // 13, 0)
    assert_same(list(second), list(first))


def test_batches_that_came_early_are_not_repeated(tmp_path):
    def hold_one(batch):
        wait_for(lambda: batch.input_id != 2 or (tmp_path / "go").exists())
        return int(batch.input_id)

    options = {"in_order": False, "transform": hold_one, "watchdog": Watchdog(hedge=False)}
    first = SteadyLoader(ring(), [1], num_workers=2, **options)
    seen = list(itertools.islice(first, 10))
    (tmp_path / "go").touch()
    second = SteadyLoader(ring(), [1], **options)
    second.load_state_dict(stored(first.state_dict()))
    assert 2 not in seen and sorted(seen + list(second)) == list(range(40))


def test_a_batch_that_raised_is_tried_again_on_resuming():
    first, second = (
        SteadyLoader(ring(), [1], transform=lambda b, n=n: 6 // (int(b.input_id) - n))
        for n in (1, -1)
    )
    batches = advanced(first, 1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert next(iter(second)) == 3


def other_edges():
    data = papers()
    data[WRITES].edge_index = data[WRITES].edge_index.flip(1)
    return data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": other_edges()}, "graph was '300 nodes, edges with hash"),
        ({"num_neighbors": [2, 3]}, r"num_neighbors was \[\[2, 2\].* is now \[\[2, 3\]"),
        ({"batch_size": 8}, "batch_size was 16 and is now 8"),
        ({"input_nodes": ("paper", range(199, -1, -1))}, "input_nodes was"),
        ({"disjoint": True}, "disjoint was False and is now True"),
        ({"shuffle": False}, "shuffle was True"),
        ({"drop_last": True}, "drop_last was False"),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
def test_a_state_from_another_loader_is_refused_naming_the_difference(changes, message):
    with pytest.raises(ValueError, match=f"different loader: {message}[^;]* To go on"):
        make(**changes).load_state_dict(make().state_dict())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: {"model": state}, "must come from a loader's state_dict"),
        (lambda state: {**state, "version": 3}, "version 3.*upgrade"),
        (lambda state: {**state, "done": 2}, "damaged: its fields do not match"),
        (lambda state: {**state, "epoch": state["epoch"] + 1}, "damaged"),
        (lambda state: {**state, "done_early": [[1]]}, "damaged"),
        (lambda state: {**state, "key": state["key"][:-1] + "x"}, "damaged"),
        (lambda state: {**state, "draws": object()}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "key"}, "damaged"),
        (lambda _: {**RELEASED["state"], "done": -1}, "damaged: its 'done' is -1"),
        (lambda _: {**RELEASED["state"], "done_early": [[1]]}, "damaged: its 'done_early'"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(edit, message):
    loader, saver = make(), make()
    advanced(saver, 3)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(edit(saver.state_dict()))
    assert_same(list(loader), list(make()))


def test_a_sampler_that_cannot_repeat_its_order_is_noticed():
    first, second = (make(sampler=list(range(n, n + 100)), shuffle=False) for n in (0, 1))
    advanced(first, 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="cannot resume: the first 2 batches from list differ"):
        list(second)


def test_a_state_beyond_the_end_of_a_sampler_without_a_length_is_noticed():
    saver, loader = (make(sampler=iter(range(n)), shuffle=False) for n in (64, 32))
    advanced(saver, 3)
    loader.load_state_dict(saver.state_dict())
    with pytest.raises(ValueError, match="3 batches done, but range_iterator gives only 2"):
        list(loader)


def through_javascript(state):
    """Every number becomes a float64, keys are sorted, and nulls are dropped."""
    text = json.dumps({k: v for k, v in state.items() if v is not None}, sort_keys=True)
    return json.loads(text, parse_int=float)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make(seed=None),
        lambda: make(seed=2**62 + 1, time_attr="year", time_window=7.0),
        lambda: make(seed=None, shuffle=False, sampler=WeightedRandomSampler([1] * 200, 150)),
    ],
)
@pytest.mark.parametrize("trip", [through_javascript, OmegaConf.create])
def test_a_state_survives_other_tools(build, trip):
    first, second = build(), build()
    rest = advanced(first, 3)
    second.load_state_dict(trip(first.state_dict()))
    assert_same(list(second), list(rest))


def ring_loader(**options):
    return SteadyLoader(ring(), [2, 1], batch_size=8, **{"shuffle": True, "seed": 7, **options})


def node_ids(loader):
    return [batch.n_id.tolist() for batch in loader]


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_version_still_gives_its_batches(version):
    fixture, loader = json.loads((FIXTURES / f"state-v{version}.json").read_text()), ring_loader()
    loader.load_state_dict(fixture["state"])
    assert [node_ids(loader), node_ids(loader)] == fixture["n_id"]


@pytest.mark.parametrize("name", SAMPLER_STATES)
def test_a_released_state_of_a_users_sampler_still_gives_its_batches(name):
    saved, loader = (
        torch.load(FIXTURES / "samplers-v1.pt", weights_only=True),
        SAMPLER_STATES[name](),
    )
    loader.load_state_dict(saved[name]["state"])
    assert list(map(seeds_in, loader)) == saved[name]["rest"]


def test_a_rounded_key_of_version_1_is_mended_from_the_seed_or_else_warned_of():
    state = {**RELEASED["state"], "key": int(float(RELEASED["state"]["key"]))}
    (loader := ring_loader()).load_state_dict(state)
    assert node_ids(loader) == RELEASED["n_id"][0]
    with pytest.warns(UserWarning, match="key looks rounded"):
        ring_loader(seed=None).load_state_dict({**state, "setup": {**state["setup"], "seed": None}})
    with pytest.raises(ValueError, match=r"damaged: its 'done' is 99.*has 5 batches"):
        loader.load_state_dict({**state, "done": 99})


@pytest.mark.parametrize("cut", [1, 2, 12, 13])
def test_a_batch_that_a_prefetch_loader_holds_is_not_done(cut):
    first, second = make(), make()
    next(iter(PrefetchLoader(first)))
    rest = advanced(PrefetchLoader(first), cut)
    second.load_state_dict(state := first.state_dict())
    assert (state["epoch"], state["done"]) == divmod(cut, 13)
    assert_same(list(second), [*rest] or list(first))
