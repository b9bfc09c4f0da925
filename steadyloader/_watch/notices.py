"""What a loader tells its user only once, above all that something runs without supervision."""

import re
from typing import NamedTuple

from steadyloader._errors import warn
from steadyloader._log.schema import IncidentRecord
from steadyloader._log.text import printable
from steadyloader._pool.config import PoolConfig
from steadyloader._watch.monitor import Monitor

_USER_CODE = "this loader's transform, sampler or other code"


class Unsupervised(NamedTuple):
    """A part of making a batch that may hang, and that runs in the trainer, not in a worker."""

    what: str
    reason: str
    is_known: bool  # The user asked for this or gets a separate warning, so the log only notes it.
    remedy: str = ""  # how to get supervision back


class UnsupervisedError(RuntimeError):
    """For `on_unsupervised="raise"`. It is no batch's fault, so it is never skipped."""


class Notices:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if self._is_new(message):
            warn(printable(message))

    def unsupervised(self, part: Unsupervised, config: PoolConfig) -> None:
        """Log once that `part` is unsupervised, and raise under `on_unsupervised="raise"`."""
        detail = f"{part.what} runs in the trainer, without supervision, because {part.reason}"
        if part.remedy and not part.is_known:
            detail += f". {_consequences(config)} {part.remedy.rstrip('.')}"
        raises = config.watchdog.on_unsupervised == "raise"
        if self._is_new(detail):
            action = "raised" if raises else "noted" if part.is_known else "warned"
            self._monitor.record(IncidentRecord(cause="unsupervised", action=action, detail=detail))
        if raises:
            self._monitor.flush()
            raise UnsupervisedError(
                printable(f'This loader has on_unsupervised="raise", and {detail}.')
            )

    def epoch_in_trainer(self, reason: str, remedy: str, config: PoolConfig) -> None:
        self._moved(Unsupervised(_USER_CODE, reason, True, remedy), config)

    def one_batch_in_trainer(self, reason: str, config: PoolConfig) -> None:
        remedy = "To have it supervised, take and return only what can be pickled."
        self._moved(Unsupervised(f"for some batches {_USER_CODE}", reason, True, remedy), config)

    def _moved(self, part: Unsupervised, config: PoolConfig) -> None:
        self.unsupervised(part, config)
        self.warn(
            f"{part.what[0].upper()}{part.what[1:]} runs in the trainer, without supervision, "
            f"because {part.reason}. {_consequences(config)} {part.remedy}"
        )

    def _is_new(self, message: str) -> bool:
        is_new = (gist := re.sub(r"0x\w+|\d+", "", message)) not in self._given
        self._given.add(gist)
        return is_new


def _consequences(config: PoolConfig) -> str:
    skipped = ", and worker_init_fn is not called for it" * bool(config.worker_init_fn)
    return (
        f"It now runs as with num_workers=0: what it changes stays changed in the trainer{skipped}."
    )
