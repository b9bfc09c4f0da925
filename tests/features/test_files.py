"""Every view of a file is read by the workers, so a failing disk cannot kill the trainer."""

import os
import tempfile

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from steadyloader import BatchFailedError, SteadyLoader
from steadyloader._memory import files
from tests.graphs import assert_same, ring
from tests.support import incidents

OPTIONS = {"batch_size": 20, "seed": 0}
VIEWS = {
    "plain": lambda x: x[:40],
    "columns": lambda x: x[:40, :32],
    "strided": lambda x: x[::2, ::3],
    "reversed": lambda x: x[:39:-1, ::-1],
    "transposed": lambda x: x[:, :40].T,
    "one_column": lambda x: x[:40, 7],
    "big_endian": lambda x: x[:40].view(">i4"),
    "text": lambda x: x[:40].view("S16"),
    "tensor": lambda x: torch.from_numpy(x)[:40, :32],
    "tensor_transposed": lambda x: torch.from_numpy(x).view(torch.bfloat16)[:, 1:80:2].T,
    "history": lambda x: torch.from_numpy(x)[:, 3:43],
}


class Columnar(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return 1 if key == "history" else super().__cat_dim__(key, value, *args, **kwargs)


@pytest.fixture(params=["named", "temporary"])
def file(request, tmp_path, monkeypatch):
    reopen = files._reopen  # Only root may open a mapping itself.
    monkeypatch.setattr(
        files, "_reopen", lambda p, *n: None if b"map_files" in p else reopen(p, *n)
    )
    with open(tmp_path / "x", "w+b") if request.param == "named" else tempfile.TemporaryFile() as f:
        yield f


def mapped(file, mode="w+"):
    rows = np.memmap(file, np.int32, mode, shape=(80, 1024))
    rows[:] = np.arange(rows.size).reshape(rows.shape) % 30_000
    return rows


def test_views_give_what_they_give_without_workers(pooled, file):
    rows = mapped(file)
    data = Columnar(**ring().to_dict(), **{name: view(rows) for name, view in VIEWS.items()})
    loader = pooled(data, [2], **OPTIONS)
    batches = iter(loader)
    assert len(batches._source.graph.file_columns) == len(VIEWS)
    assert_same(list(batches), list(SteadyLoader(data, [2], **OPTIONS)))


@pytest.mark.parametrize(
    ("view", "hook"), [("columns", None), ("tensor_transposed", lambda out: out)]
)
def test_a_failing_disk_fails_the_batch(pooled, file, view, hook):
    data = ring().update({"rows": VIEWS[view](mapped(file))})
    loader = pooled(data, [2], transform_sampler_output=hook, batch_size=40)
    assert len(list(loader)) == 1
    os.ftruncate(file.fileno(), 0)
    with pytest.raises(BatchFailedError, match="SIGBUS"):
        list(loader)


def test_a_mapping_that_workers_cannot_share_is_said_to_be_unsupervised(pooled, tmp_path):
    mapped(tmp_path / "x")
    loader = pooled(ring().update({"rows": mapped(tmp_path / "x", "c")[:40]}), [2], **OPTIONS)
    assert len(list(loader)) == 2
    assert "reading 'rows' from disk runs in the trainer" in str(incidents(loader, "unsupervised"))
