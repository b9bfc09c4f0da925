"""Other versions of Python and torch. `make test-oldest` and `make test-newest` run real ones."""

import pytest
import torch

from steadyloader import SteadyLoader
from steadyloader._log.stacks import user_line
from tests.graphs import assert_same, ring

DUMP_OF_PYTHON_3_14 = """Fatal Python error: Segmentation fault

Thread 0x00007f5a [Thread-1 (_beat)] (most recent call first):
  File "/env/site-packages/steadyloader/_pool/worker/loop.py", line 89 in _beat

Current thread 0x00007f5b [steady-worker0] (most recent call first):
  File "/project/train.py", line 7 in add_features

Current thread's C stack trace (most recent call first):
  Binary file "python", at _Py_DumpStack+0x4a [0x55d0]
"""


def test_the_users_line_is_found_before_a_c_stack():
    assert user_line(DUMP_OF_PYTHON_3_14) == "/project/train.py:7 in add_features"


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="this torch pins only for CUDA")
def test_pin_memory_on_apple_silicon_warns_and_goes_on(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda: asked.append(1) or torch.device("mps")
    )
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        batches = list(SteadyLoader(ring(), [2], batch_size=20, seed=0, pin_memory=True))
    assert asked
    assert_same(batches, list(SteadyLoader(ring(), [2], batch_size=20, seed=0)))


def test_a_torch_without_accelerators_or_in_order(monkeypatch):
    expected = list(SteadyLoader(ring(), [2], batch_size=20, seed=0))
    loader = SteadyLoader(ring(), [2], batch_size=20, seed=0, pin_memory=True)
    vars(loader).pop("in_order", None)
    monkeypatch.delattr(torch, "accelerator", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert_same(list(loader), expected)


def test_a_torch_that_cannot_use_this_numpy_is_named_at_import(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.2.2+cpu")
    monkeypatch.setattr("numpy.__version__", "2.0.1")
    with pytest.raises(ImportError, match=r'torch 2.2.2.cpu cannot .* Install "numpy<2"'):
        from steadyloader import supervise
    monkeypatch.setattr("numpy.__version__", "1.26.4")
    from steadyloader import supervise  # noqa: F401
