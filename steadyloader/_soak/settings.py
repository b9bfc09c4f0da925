"""What a soak is to do, and how that is written on a command line."""

import argparse
import math
import re
import shlex
from dataclasses import dataclass

DEFAULT_WORKERS = 4
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in _UNITS))


def read_duration(text: str) -> float:
    match = _DURATION.fullmatch(text.strip().lower())
    parts = zip(match.groups(), _UNITS.values(), strict=True) if match else ()
    seconds = sum(float(number) * unit for number, unit in parts if number)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a length of time; write one such as 90s, 30m, 1h30m, 24h or 2d"
        )
    return seconds


def write_duration(seconds: float) -> str:
    hours, minutes, rest = int(seconds // 3600), int(seconds % 3600 // 60), seconds % 60
    parts = (hours, "h"), (minutes, "m"), (rest, "s")
    return "".join(f"{number:.10g}{unit}" for number, unit in parts if number) or "0s"


@dataclass(frozen=True)
class SoakSettings:
    """Each field before `script` is the flag of the same name."""

    duration: float = 24 * 3600
    seed: int = 0
    profile: str = "default"
    loader: str = "steady"
    workers: int | None = None  # With None, our own trainer has DEFAULT_WORKERS.
    faults: str = "all"
    fault_rate: float = 12.0  # a minute
    # Seconds. This allows for a frozen pool to be noticed (3 s), and then for a new clean template
    # to import torch. On an overloaded host those two alone can take longer.
    stall_limit: float = 20.0
    data: str | None = None
    seed_type: str | None = None
    batch_size: int | None = None
    fanout: str | None = None
    time_attr: str | None = None
    watchdog: tuple[str, ...] = ()
    script: tuple[str, ...] = ()  # the user's script and its arguments, or () for our trainer
    is_module: bool = False  # whether `script` begins with a module's name
    # For tests: a bug for our trainer to have, which the soak must catch
    planted: str | None = None

    def command(self) -> str:
        """Return the command that repeats this soak's schedule.

        It lacks the script's arguments, which may hold secrets.
        """
        words = ["steadyloader", "soak"]
        for name, value in vars(self).items():
            is_flag = name not in ("watchdog", "script", "is_module", "planted")
            if is_flag and (name == "seed" or value != getattr(SoakSettings, name)):
                text = write_duration(value) if name in ("duration", "stall_limit") else value
                text = f"{value:.15g}" if name == "fault_rate" else text
                flag = f"--{name.replace('_', '-')}"
                words += [f"{flag}={text}"] if str(text).startswith("-") else [flag, str(text)]
        words += [word for setting in self.watchdog for word in ("--watchdog", setting)]
        return shlex.join([*words, *["-m"] * self.is_module, *self.script[:1]]) + " ..." * (
            len(self.script) > 1
        )
