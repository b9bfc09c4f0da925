"""Where `pin_memory=True` pins. The accelerator is a mock, and the meta device stands for a GPU."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.loader import NodeLoader

from steadyloader import SteadyLoader, SteadySampler, supervise
from tests.graphs import ring
from tests.support import wait_for

PINNED = {"pin_memory": True, "batch_size": 10}


@pytest.fixture(autouse=True)
def pins(monkeypatch):
    """The thread and the device of each pinning. As in torch, only CPU tensors can be pinned."""
    calls, devices = [], {}

    def pin_memory(tensor, *_):
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        calls.append((threading.current_thread(), devices.get(threading.get_ident())))
        (copy := tensor.clone()).was_pinned = True
        return copy

    def set_device(index):
        devices[threading.get_ident()] = index

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr("steadyloader._loaders.client.can_pin", lambda: True)
    monkeypatch.setattr("steadyloader._loaders.steps.set_device", set_device)
    for module in "base", "steps":
        monkeypatch.setattr(f"steadyloader._loaders.{module}.current_device", lambda: 3)
    monkeypatch.setattr(
        "steadyloader._memory.tensors.empty_pinned", lambda _, *a: torch.empty(a[0], dtype=a[1])
    )
    return calls


def to_device(batch):
    return batch.to("meta")


def on_a_device():
    data = ring()
    data.x = data.x.to("meta")
    return data


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: SteadyLoader(on_a_device(), [1], **options),
        lambda **options: SteadyLoader(
            ring(), [1], transform=to_device, filter_per_worker=False, **options
        ),
        lambda **options: supervise(
            NodeLoader(
                ring(),
                SteadySampler(ring(), [1]),
                transform=to_device,
                filter_per_worker=False,
                **options,
            )
        ),
    ],
    ids=["graph", "transform", "supervised"],
)
def test_a_batch_that_is_on_a_device_is_not_pinned(make, workers):
    with make(num_workers=workers, **PINNED) as loader:
        assert [batch.x.device.type for batch in loader] == ["meta"] * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: supervise(DataLoader(range(40), num_workers=2, **PINNED)),
        lambda: SteadyLoader(ring(), [1], transform=lambda b: b.input_id, num_workers=2, **PINNED),
    ],
    ids=["dataset", "transform"],
)
def test_what_workers_make_is_pinned_in_the_background_for_the_trainers_device(make, pins):
    with make() as loader:
        batches = iter(loader)
        wait_for(lambda: len(pins) == 4)
        batches = list(batches)
    assert torch.cat(batches).tolist() == list(range(40)) and all(b.was_pinned for b in batches)
    assert {(thread.name, device) for thread, device in pins} == {("steadyloader-pin", 3)}


def test_an_error_in_a_batch_or_in_its_pinning_is_raised_at_its_own_next():
    def collate(items):
        return (
            torch.zeros(1, device="meta") if items[0] == 10 else torch.tensor(60 // (items[0] - 20))
        )

    with supervise(DataLoader(range(40), num_workers=2, collate_fn=collate, **PINNED)) as loader:
        batches = iter(loader)
        assert next(batches) == -3
        with pytest.raises(RuntimeError, match="can be pinned"):
            next(batches)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert list(batches) == [6]
