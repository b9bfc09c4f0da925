"""Where each stage runs: the table in docs/architecture.md. No pool is started."""

import numpy as np
import pytest
import torch

from steadyloader import PPRSampler, SteadyLoader
from steadyloader._loaders.source import GraphSource
from tests.graphs import ring
from tests.releases.modes import Reversing, ring_in_stores
from tests.versions import fake_accelerator


def code(value):
    return value


def trainable():
    return ring().update({"x": torch.nn.Parameter(torch.ones(40, 2))})


def places(data=None, kind=SteadyLoader, fallback=None, edited=False, **options):
    """Capitals stand for a worker, brackets for a thread, and the rest for the calling thread."""
    loader = kind(data or ring(), [1], **{"num_workers": 2, **options})
    source = GraphSource(loader, loader._config())
    if edited:
        source.graph.refresh(ring())
    stages = source.plan(fallback).stages
    assert loader.stats().supervisor_pid is None
    shown = {"WORKER": str.upper, "THREAD": "[{}]".format, "CALLER": str}
    return " ".join(shown[stage.place.name](stage.name) for stage in stages)


HOOK, TRANSFORM = {"transform_sampler_output": code}, {"transform": code}
INIT, EDITED, NO_FORK = {"worker_init_fn": code}, {"edited": True}, {"fallback": True}
LATE, STORES = {"filter_per_worker": False}, {"data": ring_in_stores()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "seeds SAMPLE [gather] build"),
        ({"neighbor_sampler": PPRSampler(ring(), 2)}, "seeds SAMPLE [gather] build"),
        ({"num_workers": 0, **TRANSFORM}, "seeds sample gather build transform"),
        (TRANSFORM, "SEEDS SAMPLE GATHER BUILD TRANSFORM"),
        (INIT, "SEEDS SAMPLE GATHER BUILD"),
        (TRANSFORM | LATE, "seeds SAMPLE gather build transform"),
        (TRANSFORM | LATE | INIT, "SEEDS SAMPLE gather build transform"),
        (TRANSFORM | NO_FORK, "seeds sample gather build transform"),
        (EDITED, "seeds SAMPLE gather build"),
        (TRANSFORM | EDITED, "seeds sample gather build transform"),
        (TRANSFORM | EDITED | INIT, "SEEDS SAMPLE gather build TRANSFORM"),
        (TRANSFORM | {"data": trainable()}, "seeds SAMPLE [gather] build transform"),
        (HOOK | {"data": trainable()}, "SEEDS SAMPLE gather build"),
        (TRANSFORM | STORES, "SEEDS SAMPLE GATHER READ STORES TRANSFORM"),
        (TRANSFORM | STORES | LATE, "seeds SAMPLE gather read stores transform"),
        (STORES | NO_FORK, "seeds sample gather read stores"),
        ({"data": ring_in_stores(), "filter_per_worker": True}, "SAMPLE"),
        (HOOK, "SEEDS SAMPLE GATHER BUILD"),
        (HOOK | NO_FORK, "seeds sample gather build"),
        (HOOK | LATE, "SAMPLE filter"),
        ({"kind": Reversing, **TRANSFORM}, "SAMPLE"),
        ({"kind": Reversing, **LATE}, "SAMPLE filter"),
        ({"kind": Reversing, **NO_FORK}, "sample"),
        ({"kind": Reversing, **EDITED}, "sample"),
        ({"kind": Reversing, "num_workers": 0}, "sample"),
    ],
)
def test_places(options, expected):
    assert places(**options) == expected


def test_files_are_read_where_the_sample_is_made(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((40, 2)))
    data = ring().update({"x": np.load(tmp_path / "x.npy", mmap_mode="r")})
    assert places(data) == "seeds SAMPLE READ FILES [gather] build"
    assert places(data, **HOOK) == "SEEDS SAMPLE GATHER BUILD"
    assert places(data, num_workers=0) == "seeds sample gather build"


def test_pinning_comes_last(monkeypatch):
    fake_accelerator(monkeypatch)
    assert places(pin_memory=True, **TRANSFORM) == "SEEDS SAMPLE GATHER BUILD TRANSFORM [pin]"
    assert places(pin_memory=True, kind=Reversing) == "SAMPLE [pin]"
