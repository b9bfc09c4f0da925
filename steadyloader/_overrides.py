"""Passes `--workers` and `--watchdog` on in the environment, which ranks and children inherit."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable

from steadyloader._settings import Watchdog, as_watchdog, check_setting

WORKERS, WATCHDOG = "STEADYLOADER_WORKERS", "STEADYLOADER_WATCHDOG"
_WORDS = {"none": None, "null": None, "true": True, "false": False}


def variables_for(workers: int | None, settings: Iterable[str]) -> dict[str, str]:
    """Return the environment variables for `--workers` and for texts such as "batch_timeout=60".

    Raises TypeError or ValueError for an invalid setting.
    """
    given = dict(map(_read_setting, settings))
    # The script's modules are not imported here, so dotted names in `retry_on` are checked later.
    names = str(given.get("retry_on") or "").split(",")
    as_watchdog(given | {"retry_on": [name for name in names if name and "." not in name]})
    variables = {WORKERS: str(workers)} if workers else {}
    return variables | ({WATCHDOG: json.dumps(given)} if given else {})


def _read_setting(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"expected a setting such as batch_timeout=60, but got {text!r}")
    check_setting(name := name.replace("-", "_"))
    if name == "log_dir":
        return name, os.path.abspath(os.path.expanduser(value))
    for kind in int, float:
        with contextlib.suppress(ValueError):
            return name, kind(value)
    return name, _WORDS.get(value.lower(), value)


def workers_for_a_loader_without() -> int:
    """Return the number of workers that `--workers` gives a loader with `num_workers=0`."""
    return int(os.environ.get(WORKERS) or 0)


def watchdog_in_force(given: object) -> Watchdog:
    """Return the script's `watchdog=`, with each setting from `--watchdog` overriding its own."""
    watchdog, settings = as_watchdog(given) or Watchdog(), os.environ.get(WATCHDOG)
    return dataclasses.replace(watchdog, **json.loads(settings)) if settings else watchdog
