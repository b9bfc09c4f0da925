"""`next(iter(loader))` costs no epoch, and disturbs no saved or loaded place."""

import itertools
import sys

import pytest
from torch.utils.data import DataLoader

from steadyloader import SteadyLoader, supervise
from tests.graphs import ring
from tests.releases.samplers import Drawing, seeds_in

LOADERS = {
    "seeded": lambda: SteadyLoader(ring(), [1], batch_size=4, shuffle=True, seed=0),
    "unseeded": lambda: SteadyLoader(ring(), [1], batch_size=4, shuffle=True),
    "sampler": lambda: SteadyLoader(ring(), [1], batch_size=4, sampler=Drawing()),
    "dataset": lambda: supervise(DataLoader(range(40), 4, shuffle=True)),
}


@pytest.fixture(params=LOADERS)
def make(request):
    return LOADERS[request.param]


def peek(loader):
    return seeds_in(next(iter(loader)))


def peek_by_loop(loader):
    for batch in loader:
        return seeds_in(batch)
    return None


def take(batches, count=None):
    return list(map(seeds_in, itertools.islice(batches, count)))


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["done"]


@pytest.mark.parametrize("look", [peek, peek_by_loop])
def test_peeks_differ_and_count_for_nothing(make, look):
    loader = make()
    for epoch in range(2):
        assert len({tuple(look(loader)) for _ in range(3)}) == 3
        assert place(loader) == (epoch, 0)
        next(batches := iter(loader))
        assert place(loader) == (epoch, 1)
        take(batches)


def test_a_seeded_run_has_a_new_order_for_each_iter_and_resumes_with_the_same():
    plain, peeking, resumed = (LOADERS["seeded"]() for _ in range(3))
    orders = [take(plain) for _ in range(5)]
    assert peek(peeking) == orders[0][0]
    assert take(batches := iter(peeking), 3) == orders[1][:3] and peek(peeking) == orders[2][0]
    resumed.load_state_dict(peeking.state_dict())
    assert (
        [take(resumed), take(resumed)]
        == [take(batches), take(peeking)]
        == [orders[1][3:], orders[3]]
    )
    resumed.load_state_dict(peeking.state_dict())
    peek(resumed), peek(resumed)
    assert take(resumed) == orders[4] and place(resumed) == (3, 0)


@pytest.mark.parametrize("look", [peek, lambda loader: take(loader, 3)], ids=["one", "three"])
@pytest.mark.parametrize("steps_after", [0, 2])
def test_a_look_in_mid_epoch_leaves_the_place_alone(make, look, steps_after):
    loader, resumed = make(), make()
    seen = take(batches := iter(loader), 5)
    look(loader)
    seen += take(batches, steps_after)
    assert place(loader) == (0, 5 + steps_after)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(itertools.chain(*seen, *take(resumed))) == list(range(40))
    take(batches), take(loader, 2)
    assert place(loader) == (1, 2)


@pytest.mark.parametrize("step", [0, 2, 8])
@pytest.mark.parametrize("count", [1, 3, None])
def test_a_loop_keeps_the_place_whatever_its_body_takes(make, step, count):
    loader = make()
    for number, _ in enumerate(batch for batch in loader):
        if number == step:
            take(kept := iter(loader), count)
        assert place(loader) == divmod(number + 1, 10)
    assert place(loader) == (1, 0) and kept


@pytest.mark.parametrize("look", [peek, peek_by_loop])
def test_peeks_leave_a_loaded_place_alone(make, look):
    loader, resumed = make(), make()
    take(batches := iter(loader), 4)
    state, rest = loader.state_dict(), take(batches)
    resumed.load_state_dict(state)
    looks = {tuple(look(resumed)) for _ in range(3)}
    assert len(looks) == 3 or look is peek_by_loop or sys.version_info < (3, 11)
    assert resumed.state_dict() == state and take(resumed) == rest


def test_epochs_of_one_batch_do_not_repeat_a_loaded_place_for_good(make):
    loader = make()
    next(batches := iter(loader))
    loader.load_state_dict(loader.state_dict())
    rest = take(batches)
    assert len({tuple(peek_by_loop(loader)) for _ in range(20)}) > 10
    assert take(loader)[1:] == rest, "a loop that was taken for a peek goes on at the place"


def test_a_loader_of_one_batch_counts_loops_and_not_peeks():
    loader = SteadyLoader(ring(), [1], batch_size=40)
    peek(loader), take(loader), take(loader), peek(loader)
    assert place(loader) == (2, 0)
