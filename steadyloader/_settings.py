"""The settings of supervision."""

import contextlib
import difflib
import math
import numbers
import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Literal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True, kw_only=True)
class Watchdog:
    """How a loader's workers are supervised. The defaults suit a long run. Times are in seconds.

    Args:
        batch_timeout: how long a worker may spend on a batch. The limit doubles with each retry.
            None takes the loader's `timeout`, or else derives a limit from finished batches' times.
        heartbeat_interval: how often a worker says that it is alive.
        heartbeat_timeout: how long a worker may be silent while also using no CPU.
        start_timeout: how long a worker may take to start. The limit applies once to the imports
            and the first compile, and again to `worker_init_fn`.
        max_memory_growth: how much memory a worker may gain after its first few batches before it
            is replaced, in bytes or as text such as "512MiB". Shared memory that only the worker
            maps counts too. None is 1 GiB, doubled up to 4 GiB with each replacement, so that a
            cache can fill.
        max_attempts: how often a batch may crash or hang a worker before it fails.
        hedge: whether an idle worker also computes a batch that is overdue. None does so only for
            loaders without user code. True does so for your code too, which may then run twice at
            once for the same batch, and in any worker.
        on_failure: whether to "raise" or "skip" when a batch fails.
        retry_on: the exceptions that mean that a server is down (an outage), as classes or names. A
            batch that raises one of them, or an error caused by one, is retried after a pause.
        retry_for: how long an outage may last before the exception is raised. 0 retries nothing.
        stall_timeout: how long the trainer may be stuck before its stacks are logged. None is 180
            seconds, or longer if the training loop has had long pauses before.
        on_stall: whether to "warn" after `stall_timeout`, or to "abort" the trainer with exit
            status 86.
        on_unsupervised: whether to "warn" or "raise" when user code or a store runs in the trainer.
        log_dir: where the log goes. None takes $STEADYLOADER_LOG_DIR, or else the user's state
            directory.
    """

    __module__ = "steadyloader"

    batch_timeout: float | None = None
    heartbeat_interval: float = 1.0
    heartbeat_timeout: float = 10.0
    start_timeout: float = 120.0
    max_memory_growth: int | str | None = None
    max_attempts: int = 3
    hedge: bool | None = None
    on_failure: Literal["raise", "skip"] = "raise"
    retry_on: tuple[type[Exception], ...] = (ConnectionError, TimeoutError)
    retry_for: float = 120.0
    stall_timeout: float | None = None
    on_stall: Literal["warn", "abort"] = "warn"
    on_unsupervised: Literal["warn", "raise"] = "warn"
    log_dir: str | os.PathLike[str] | None = None

    def __new__(cls, *_: object, **settings: object) -> "Watchdog":
        for name in settings if cls is Watchdog else ():
            check_setting(name)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "retry_on", _exceptions(self.retry_on))
        if self.retry_for != 0:
            check_seconds("retry_for", self.retry_for)
        check_choice("on_stall", self.on_stall, ("warn", "abort"))
        for name in ("batch_timeout", "stall_timeout"):
            if getattr(self, name) is not None:
                check_seconds(name, getattr(self, name))
        for name in ("heartbeat_interval", "heartbeat_timeout", "start_timeout"):
            check_seconds(name, getattr(self, name))
        if self.heartbeat_timeout < 2 * self.heartbeat_interval:
            raise ValueError(
                "heartbeat_timeout must be at least twice heartbeat_interval "
                f"({self.heartbeat_interval}), got {self.heartbeat_timeout}"
            )
        if self.max_memory_growth is not None:
            parse_size("max_memory_growth", self.max_memory_growth)
        check_count("max_attempts", self.max_attempts, least=1)
        if not isinstance(self.hedge, bool | None):
            raise TypeError(f"hedge must be True, False or None, got {self.hedge!r}")
        check_choice("on_failure", self.on_failure, ("raise", "skip"))
        check_choice("on_unsupervised", self.on_unsupervised, ("warn", "raise"))
        if not isinstance(self.log_dir, str | os.PathLike | None):
            raise TypeError(f"log_dir must be a path or None, got {self.log_dir!r}")


def check_setting(name: object) -> None:
    if name not in (known := [field.name for field in fields(Watchdog)]):
        (nearest,) = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
        raise TypeError(f"Watchdog has no setting {name!r:.80}; the nearest is {nearest!r}")


def as_watchdog(given: object) -> Watchdog | None:
    """Convert a loader's `watchdog=` argument: a Watchdog, a mapping of settings, or None."""
    if isinstance(given, Mapping):
        for name in given:
            check_setting(name)
        return Watchdog(**given)
    if not isinstance(given, Watchdog | None):
        raise TypeError(f"watchdog must be a Watchdog, a mapping or None, got {given!r:.80}")
    return given


def _exceptions(given: object) -> tuple[type[Exception], ...]:
    """Convert `retry_on` to classes. Configuration files and command lines can give only names."""
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",") if name.strip()]
    kinds = []
    for item in given if isinstance(given, Iterable) else [given] * (given is not None):
        kind = item
        if isinstance(item, str):
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                kind = pkgutil.resolve_name(item if "." in item else f"builtins.{item}")
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(
                "retry_on must have exception classes, or names such as 'OSError' and "
                f"'redis.ConnectionError', got {item!r:.80}"
            )
        kinds.append(kind)
    return tuple(kinds)


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, got {value!r}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, got {value!r:.80}")


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")


def parse_size(name: str, value: object) -> int:
    """Read bytes from a number, or from text such as "512MiB" or "1.5 GB"."""
    size = 0.0
    if isinstance(value, str):
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?|)b?", value.strip().lower()):
            size = float(match[1]) * _UNITS[match[2]]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise ValueError(f"{name} must be a size in bytes or such as '512MiB', got {value!r}")
    return int(size)
