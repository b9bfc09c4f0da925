"""The same as test_kept_inputs, with real transforms and the trainer's own reuse of buffers."""

import pytest
import torch

from steadyloader import SteadyLoader, Watchdog
from tests.graphs import papers


@pytest.mark.parametrize("hetero", [False, True], ids=["Data", "HeteroData"])
def test_kept_tensors_never_change_and_nothing_else_is_copied(hetero):
    bank, copied, buffers = [], [], []

    def watch_copies(_worker_id):
        from steadyloader._pool import worker

        original = worker.copy_pages
        worker.copy_pages = lambda mapping: (copied.append(1), original(mapping))

    def transform(batch):
        import torch_geometric.transforms as T

        x = batch.node_stores[0].x
        step = len(buffers)
        with open("/proc/self/maps") as maps:
            (line,) = [line for line in maps if line.startswith(f"{x.data_ptr():x}-")]
        buffers.append(line.split()[2] if "memfd:steadyloader" in line else None)
        intact = [torch.equal(torch.as_tensor(kept), copy) for kept, copy in bank]
        report = len(copied), intact, list(buffers)
        if 4 <= step < 8:
            kept = [x, x[3:, ::2], x.numpy()[1:], x][step - 4]
            bank.append((kept, torch.as_tensor(kept).clone()))
        if step == 7:
            raise ValueError("after keeping")
        return T.AddSelfLoops()(batch), report

    data = papers(3000, features=256)
    loader = SteadyLoader(
        data if hetero else data.to_homogeneous(),
        [0],
        input_nodes=("paper", torch.arange(3000)) if hetero else torch.arange(3000),
        batch_size=100,
        transform=transform,
        worker_init_fn=watch_copies,
        num_workers=1,
        watchdog=Watchdog(on_failure="skip"),
    )
    with loader:
        reports = sorted((report for _, report in loader), key=lambda report: len(report[2]))
    assert len(reports) == 29, "one batch raised"
    assert [copies for copies, *_ in reports] == [0, 0, 0, 0, 0, 1, 2] + [4] * 22
    _, intact, offsets = reports[-1]
    assert None not in offsets and set(offsets[4:8]) & set(offsets[8:]), "no buffer was reused"
    assert intact == [True] * 4
