"""Network file systems, and limits on open files."""

import errno
import fcntl
import os
import resource
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from torch_geometric.data import HeteroData

from steadyloader import SteadyLoader, open_graph, save_graph
from steadyloader._memory import drafts, folder
from tests.graphs import assert_same, ring
from tests.pool.bare import BarePool
from tests.support import incidents


def test_a_pool_starts_with_tmpdir_on_nfs_and_leaves_nothing_there(monkeypatch):
    """NFS gives a file that is deleted while open a hidden name, until it is closed."""
    unlink, home, renamed = os.unlink, tempfile.gettempdir(), []

    def nfs_unlink(path, *, dir_fd=None):
        path = Path(os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else "", path)
        links = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        if not (path.is_relative_to(home) and str(path) in links):
            return unlink(path)
        if path.name.startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return renamed.append(path.rename(path.with_name(".nfs0001")))

    monkeypatch.setattr(os, "unlink", nfs_unlink)
    with BarePool() as bare:
        assert bare.call(os.getpid) != os.getpid() and not bare.incidents
    assert renamed and not os.listdir(home)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_without_locks_the_first_writer_wins(tmp_path, monkeypatch, caplog, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    def sync_after_a_rival(_path):
        monkeypatch.setattr(folder, "_sync", sync)
        save_graph(ring(8), rival.pop())

    sync, rival = folder._sync, [tmp_path / "second", tmp_path / "first"]
    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(folder, "_sync", sync_after_a_rival)
    assert_same(open_graph(tmp_path / "first", build=ring), ring(8))
    monkeypatch.setattr(folder, "_sync", sync_after_a_rival)
    with pytest.raises(FileExistsError, match="another process has saved"):
        save_graph(ring(), tmp_path / "second")
    assert_same(open_graph(tmp_path / "second"), ring(8))
    assert not rival and sorted(os.listdir(tmp_path)) == ["first", "second"]
    assert caplog.text.count("has no locks") == 1


def test_a_lock_that_other_machines_may_not_see_spares_their_drafts(tmp_path, monkeypatch):
    path = tmp_path / "graph"
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "_host", lambda: "0123abcd")
        living, abandoned = drafts.new_draft(path), drafts.new_draft(path)
    for draft in living, abandoned, drafts.new_draft(path):
        draft.mkdir()
    os.utime(abandoned, (0, 0))
    with drafts.turn_to_write(path), folder.Draft(path):
        pass
    assert drafts.drafts_of(path) == [living]
    save_graph(ring(), path)
    assert os.listdir(tmp_path) == ["graph"]


def test_a_graph_with_more_files_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_sync", lambda _: None)
    most, data = psutil.Process().num_fds() + 100, HeteroData()
    data["node"].num_nodes = 40
    for number in range(most):
        data["node", f"to{number}", "node"].edge_index = ring().edge_index[:, number % 3 :: 3]
        data["node", f"to{number}", "node"].edge_attr = torch.full((40, 1), number)
    options, before = (
        {"input_nodes": "node", "batch_size": 20},
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
    try:
        save_graph(data, tmp_path / "graph")
        loader = SteadyLoader(open_graph(tmp_path / "graph"), [1], num_workers=1, **options)
        batches = list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert_same(batches, list(SteadyLoader(data, [1], **options)))
    (notice,) = incidents(loader)
    assert "'edge_attr' from disk" in notice["detail"] and "ulimit -n" in notice["detail"]


def test_a_graph_whose_folder_is_replaced_after_opening_is_still_checked_and_read(tmp_path):
    save_graph(ring(), tmp_path / "graph")
    opened = open_graph(tmp_path / "graph")
    shutil.rmtree(tmp_path / "graph")
    save_graph(ring(50), tmp_path / "graph")
    assert_same(
        *(list(SteadyLoader(data, [2], batch_size=20, seed=0)) for data in (opened, ring()))
    )
