"""What a test must do differently on the oldest torch and PyG that are supported."""

import inspect

import pytest
import torch
import torch_geometric

needs_in_order = pytest.mark.skipif(
    "in_order" not in inspect.signature(torch.utils.data.DataLoader).parameters,
    reason="this DataLoader has no in_order",
)
PYG_2_6 = torch_geometric.__version__.startswith("2.6.")


def fake_accelerator(monkeypatch, available=True, current=lambda: 0, choose=None):
    if hasattr(torch, "accelerator"):
        module, getter, setter = torch.accelerator, "current_device_index", "set_device_index"
    else:
        module, getter, setter = torch.cuda, "current_device", "set_device"
    monkeypatch.setattr(module, "is_available", lambda: available)
    monkeypatch.setattr(module, getter, current)
    monkeypatch.setattr(module, setter, choose)
