"""What a test must do differently on the oldest torch and PyG, and under gVisor."""

import inspect
from pathlib import Path

import pytest
import torch
import torch_geometric

needs_in_order = pytest.mark.skipif(
    "in_order" not in inspect.signature(torch.utils.data.DataLoader).parameters,
    reason="this DataLoader has no in_order",
)
needs_generators_that_pickle = pytest.mark.skipif(
    "__reduce__" not in vars(torch.Generator), reason="this torch cannot pickle a Generator"
)
ON_GVISOR = "RssAnon" not in Path("/proc/self/status").read_text()
PYG_2_6 = torch_geometric.__version__.startswith("2.6.")


def fake_accelerator(monkeypatch, available=True, current=lambda: 0, choose=None):
    if hasattr(torch, "accelerator"):
        module, getter, setter = torch.accelerator, "current_device_index", "set_device_index"
    else:
        module, getter, setter = torch.cuda, "current_device", "set_device"
    monkeypatch.setattr(module, "is_available", lambda: available)
    monkeypatch.setattr(module, getter, current)
    monkeypatch.setattr(module, setter, choose)
