"""What a loader tells its user only once, above all that something runs without supervision."""

import re

from steadyloader._engine.monitor import Monitor
from steadyloader._engine.stages import PoolConfig, Unsupervised
from steadyloader._errors import warn
from steadyloader._log.schema import IncidentRecord
from steadyloader._log.text import printable

_USER_CODE = "transform, sampler or other code"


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
        """What the user asked for is only noted in the log."""
        detail = f"{part.what} runs in the trainer, without supervision, because {part.reason}"
        raises = config.watchdog.on_unsupervised == "raise"
        if self._is_new(detail):
            action = "raised" if raises else "noted" if part.is_known else "warned"
            self._monitor.record(IncidentRecord(cause="unsupervised", action=action, detail=detail))
        if raises:
            self._monitor.flush()
            raise UnsupervisedError(
                printable(f'This loader has on_unsupervised="raise", and {detail}.')
            )

    def not_picklable(self, reason: str, config: PoolConfig, *, one_batch: bool = False) -> None:
        what = f"{'for some batches ' * one_batch}this loader's {_USER_CODE}"
        self.unsupervised(Unsupervised(what, reason, is_known=True), config)
        skipped = " worker_init_fn is not called." * bool(config.worker_init_fn and not one_batch)
        self.warn(
            f"{what[0].upper()}{what[1:]} runs in the trainer, without supervision, because "
            f"{reason}. The batches are the same.{skipped}"
        )

    def _is_new(self, message: str) -> bool:
        is_new = (gist := re.sub(r"0x\w+|\d+", "", message)) not in self._given
        self._given.add(gist)
        return is_new
