"""A cached kernel is never one of other sources, or for another CPU."""

import errno
import os
import sys

import numba
import pytest

from steadyloader._kernels import jit

SOURCE = "def answer():\n    return {}\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return the kernel's answer, and whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "announce_compiling", lambda _: None)

    def run(version):
        (path := tmp_path / "kernels.py").write_text(SOURCE.format(version))
        monkeypatch.setattr(jit, "_SOURCES", str(version))
        exec(compile(path.read_text(), path, "exec"), names := {"__name__": __name__})
        kernel = jit.kernel(names["answer"])
        return kernel(), bool(kernel.stats.cache_hits)

    return run


def test_a_failed_write_after_a_change_of_source_leaves_no_old_kernel(run, tmp_path, monkeypatch):
    assert [run(1000), run(1000)] == [(1000, False), (1000, True)]
    replace, refused = os.replace, []

    def full_disk(source, target):
        if str(target).endswith(".nbc"):
            refused.append(target)
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full_disk)
        assert run(2000) == (2000, False) and refused
    assert [run(2000), run(2000)] == [(2000, False), (2000, True)]

    (file,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert [run(2000), run(2000)] == [(2000, False), (2000, True)]


def test_each_cpu_has_its_own_file(run, tmp_path, monkeypatch):
    run(1000)
    codegen = type(jit.kernel(jit.step).targetctx.codegen())
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "magic_tuple", lambda _: ("x86_64", "another CPU", "+avx9000"))
        assert run(1000) == (1000, False)
    assert run(1000) == (1000, True)
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 2


@pytest.mark.parametrize("lacks", ["module", "hook"])
def test_a_numba_without_the_private_cache_api_only_costs_the_cache(run, monkeypatch, lacks):
    monkeypatch.setattr(jit, "announce_compiling", (said := []).append)
    if lacks == "module":
        monkeypatch.setitem(sys.modules, "numba.core.caching", None)
        monkeypatch.delitem(sys.modules, "steadyloader._compat.numba_cache")
    else:
        monkeypatch.delattr("numba.core.caching.Cache._index_key")
    assert [run(7), run(7)] == [(7, False), (7, False)]
    assert "cannot be cached with numba" in said[0]
