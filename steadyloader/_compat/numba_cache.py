"""Every use of numba's private API for caching. Importing this fails on a numba that lacks it."""

import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache

from steadyloader._errors import raise_if_interrupt

# Makes what loads and saves a kernel's files, from a folder, its name, tool versions and a pickler.
Files = Callable[[str, str, str, Callable[[object], bytes]], object]


class KernelCache(FunctionCache):
    """numba's disk cache, made optional: a full disk or a damaged file only costs a compile."""

    def __init__(
        self,
        function: Callable[..., object],
        files: Files,
        sources: str,
        on_miss: Callable[[], None],
    ) -> None:
        super().__init__(function)
        if not (hasattr(self, "_cache_file") and hasattr(FunctionCache, "_index_key")):
            raise NotImplementedError("this numba would not notice a change of a kernel's steps")
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        tools = f"{sys.implementation.cache_tag} {numba.__version__} {np.__version__}"
        self._cache_file = files(self.cache_path, name, tools, serialize.dumps)
        self._sources, self._on_miss = sources, on_miss

    def _index_key(self, sig: object, codegen: object) -> tuple[object, ...]:
        # numba checks only a kernel's own file, so add the hash of the files that it inlines from.
        return (*super()._index_key(sig, codegen), self._sources)

    def load_overload(self, *arguments: object) -> object:
        try:
            found = super().load_overload(*arguments)
        except Exception as error:
            raise_if_interrupt(error)
            found = None
        if found is None:
            self._on_miss()
        return found

    def save_overload(self, *arguments: object) -> None:
        try:
            super().save_overload(*arguments)
        except Exception as error:
            raise_if_interrupt(error)

    def serve(self, dispatcher: Any) -> None:
        dispatcher._cache = self
