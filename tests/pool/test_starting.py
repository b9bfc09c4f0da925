"""A pool starts on any build of Python."""

import os

from tests.pool.bare import BarePool


def test_a_python_without_o_path_starts_a_pool(monkeypatch):
    monkeypatch.delattr(os, "O_PATH", raising=False)
    with BarePool() as bare:
        assert bare.call(os.getpid) != os.getpid()
        assert bare.incidents == []
