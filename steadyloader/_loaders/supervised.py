"""`supervise()`: any map-style DataLoader, with its batches made by our pool.

The wrapper that it returns is an instance of a subclass of the loader's class, and shares the
original's `__dict__`. The original's methods and closures, such as a bound `collate_fn`, therefore
see whatever is assigned to the wrapper.
"""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from steadyloader._compat import accelerate
from steadyloader._compat.lightning import loader_being_rebuilt
from steadyloader._loaders.arguments import check_seed_and_name, number_of_workers
from steadyloader._loaders.base import SteadyBase
from steadyloader._loaders.config import UserFunction
from steadyloader._loaders.dataset_source import has_pygs_iterator
from steadyloader._loaders.driver import Driver, steady_loader_in
from steadyloader._loaders.origin import building_line
from steadyloader._settings import Watchdog, as_watchdog, check_count, check_seconds
from steadyloader._watch.counters import Stats

_SETTINGS = "seed", "watchdog", "name"


def supervise(
    loader: DataLoader[object],
    *,
    seed: int | None = None,
    watchdog: Watchdog | Mapping[str, object] | None = None,
    name: str | None = None,
) -> Any:
    """Return a loader that yields the same items as `loader`, from supervised workers.

    It is an instance of the loader's class and shares its attributes. It also has `stats()`,
    `metrics()`, `replay()`, `state_dict()`, `load_state_dict()` and `close()`.

    Args:
        loader: a map-style `DataLoader` of any subclass, or what accelerate has prepared from one.
        seed: fixes every epoch's batches, whatever `torch.manual_seed` was given.
        watchdog: how the workers are supervised, as a `Watchdog` or a mapping of its settings.
        name: what the log and `metrics()` call this loader, such as "train".
    """
    _check(loader, seed, name)
    given: dict[str, Any] = {"seed": seed, "watchdog": as_watchdog(watchdog), "name": name}
    given = {key: value for key, value in given.items() if value is not None}
    if (inner := accelerate.inner_loader(loader)) is not None:
        supervised = supervise(inner, **given)
        return loader if supervised is inner else accelerate.with_inner_loader(loader, supervised)
    if isinstance(loader, SteadyBase | SupervisedLoader):
        if not given:
            return loader
        twin = copy.copy(loader)
        holder: object = twin._driver if isinstance(twin, SupervisedLoader) else twin
        vars(holder).update(given)
        return twin
    settings = _settings_of(steady_loader_in(loader)) | given
    if (workers := number_of_workers(loader.num_workers)) and not loader.num_workers:
        loader.num_workers, loader.prefetch_factor = workers, 2
    supervised = _blank(type(loader))
    supervised.__setstate__(Driver(loader, building_line(loader), **settings))
    return supervised


def _check(loader: object, seed: object, name: object) -> None:
    if not isinstance(loader, DataLoader):
        wraps = isinstance(getattr(loader, "loader", None), DataLoader)
        advice = "; supervise the loader that it wraps" if wraps else ""
        raise TypeError(f"loader must be a DataLoader, got {type(loader).__name__}{advice}")
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            f"{type(loader.dataset).__name__} is an IterableDataset, which cannot be supervised: "
            "its batches have no indices, so one that a dead or hung worker had cannot be "
            "replayed. Give the dataset a __getitem__ and a __len__ instead."
        )
    if any(kind.__name__ == "StatefulDataLoader" for kind in loader.__class__.__mro__):
        raise TypeError(
            "torchdata's StatefulDataLoader cannot be supervised, because it runs workers of its "
            "own. Supervise a plain DataLoader, and in accelerate drop use_stateful_dataloader: "
            "what supervise() returns has state_dict() and load_state_dict() too."
        )
    check_seed_and_name(seed, name)
    check_count("num_workers", loader.num_workers or 0, least=0)
    if loader.timeout != 0:
        check_seconds("timeout", loader.timeout)


def _settings_of(source: Driver | SteadyBase | None) -> dict[str, Any]:
    return {} if source is None else {name: getattr(source, name) for name in _SETTINGS}


class _Setting:
    """Makes an argument of `supervise` an attribute, unless the original loader has that name."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def _holder(self, loader: "SupervisedLoader") -> object:
        driver = loader._driver
        return driver.loader if hasattr(driver.loader, self._name) else driver

    def __get__(self, loader: "SupervisedLoader | None", _owner: type | None = None) -> object:
        return self if loader is None else getattr(self._holder(loader), self._name)

    def __set__(self, loader: "SupervisedLoader", value: object) -> None:
        setattr(self._holder(loader), self._name, value)


class SupervisedLoader:
    """The wrapper's own methods. This mixin precedes the original loader's class in the bases."""

    # These are slots because `__dict__` is shared with the original loader, which must not see
    # them. `DataLoader.__iter__` may assign `_iterator`.
    __slots__ = "_driver", "_iterator"
    _driver: Driver
    seed, watchdog, name = _Setting(), _Setting(), _Setting()

    def __reduce_ex__(self, _protocol: object) -> tuple[object, ...]:
        return _blank, (type(self._driver.loader),), self._driver

    def __setstate__(self, driver: Driver) -> None:
        object.__setattr__(self, "__dict__", vars(driver.loader))
        object.__setattr__(self, "_driver", driver)
        object.__setattr__(self, "_iterator", None)

    def __copy__(self) -> "SupervisedLoader":
        driver, original = copy.copy(self._driver), self._driver.loader
        driver.loader = copy.copy(original)
        twin = _blank(type(original))
        twin.__setstate__(driver)
        return twin

    def __iter__(self) -> Iterator[object]:
        object.__setattr__(self, "_iterator", None)
        batches: Iterator[object] = super().__iter__()  # type: ignore[misc]
        return batches if self._driver.has_iterated else _checked(batches, self._driver)

    @property
    def collate_fn(self) -> UserFunction:
        """Warn if the caller is building or running an unsupervised loader with this function."""
        if function := accelerate.rebuilding_function():
            call = "accelerator.prepare" if function == "prepare_data_loader" else function
            self._driver._warn_of_bypass(
                f"{call}() builds a new loader from this one's parts, and that runs without "
                f"supervision. Wrap the result: steadyloader.supervise({call}(...))."
            )
        self._driver._warn_if_bypassed()
        return self._driver.loader.collate_fn

    @collate_fn.setter
    def collate_fn(self, function: UserFunction) -> None:
        self._driver.loader.collate_fn = function

    def stats(self) -> Stats:
        """Return a snapshot of the pool's pids, the loader's counts and the path of its log."""
        return self._driver.stats()

    def metrics(self) -> dict[str, int | float]:
        """Return counts, waits and memory as a flat dict, for W&B, TensorBoard or MLflow."""
        return self._driver.metrics()

    def replay(self, record: Mapping[str, object]) -> object:
        """Compute the batch of an error's `record` again in this process."""
        return self._driver.replay(record)

    def state_dict(self) -> dict[str, object]:
        """Return where the latest epoch is."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Make the next `iter()` go on from where `state_dict()` was called."""
        self._driver.load_state_dict(state_dict)

    def close(self) -> None:
        """End the pool and free its memory, and call the original's `close` if it has one."""
        self._driver.close()
        if callable(close := getattr(super(), "close", None)):
            close()

    def __enter__(self) -> "SupervisedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _PooledLoader(DataLoader[object]):
    """Precedes `DataLoader` in the bases, so that `super().__iter__()` reaches our pool."""

    _driver: Driver

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        return self._driver.iterate()


def _checked(batches: Iterator[object], driver: Driver) -> Iterator[object]:
    """Yield the batches, but raise if a subclass made them without calling `super().__iter__()`."""
    for batch in batches:
        if not driver.has_iterated:
            raise TypeError(
                f"{type(driver.loader).__name__} cannot be supervised: it makes its batches "
                "without super().__iter__(), so they have no indices and cannot be replayed. Move "
                "that work into the dataset's __getitem__ or into collate_fn."
            )
        yield batch


@functools.cache
def _subclass(kind: type) -> type:
    @functools.wraps(kind.__init__)  # type: ignore[misc]
    def rebuild(self: SupervisedLoader, *args: object, **kwargs: Any) -> None:
        """Lightning reads this signature, and calls the class to rebuild it with a new sampler."""
        loader, model = kind(*args, **kwargs), loader_being_rebuilt()
        if isinstance(model, SupervisedLoader):
            driver = Driver(loader, model._driver._built_at, **_settings_of(model._driver))
        else:
            driver = Driver(loader, building_line(loader))
        self.__setstate__(driver)

    namespace: dict[str, object] = {"__init__": rebuild, "__module__": __name__}
    # Skip PyG's iterator. `filter_fn` becomes a stage, so it is seeded and can be replayed.
    if has_pygs_iterator(kind):
        namespace["_get_iterator"] = _PooledLoader._get_iterator
    bases = SupervisedLoader, *([] if kind is DataLoader else [kind]), _PooledLoader
    return type(f"Supervised{kind.__name__}", bases, namespace)


def _blank(kind: type) -> SupervisedLoader:
    return object.__new__(_subclass(kind))
