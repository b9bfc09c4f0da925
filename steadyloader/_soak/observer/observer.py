"""One soak from start to end, as seen from outside the trainer."""

import contextlib
import math
import tempfile
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from steadyloader._hook import Growth
from steadyloader._soak import channel
from steadyloader._soak.digests import Digests
from steadyloader._soak.observer.injector import Injector
from steadyloader._soak.observer.resources import ResourceHistory
from steadyloader._soak.observer.restarts import RestartCheck
from steadyloader._soak.observer.subject import Subject
from steadyloader._soak.observer.tally import CheckFailedError
from steadyloader._soak.observer.workers import WorkerGrowth
from steadyloader._soak.settings import SoakSettings

LOOK_INTERVAL = 0.1  # seconds between scans of the process tree
NOTABLE_WAIT = 0.02  # seconds. A longer wait for a batch is charged to a fault.
# A silent trainer may just be busy in its model. It counts as frozen only this many seconds past
# the stall limit.
SILENCE = 10.0
START_SECONDS, STOP_SECONDS = 1800.0, 60.0
STOP_SECONDS_AFTER_CTRL_C = 5.0
# Once a loader has run without workers, the script has this long to build a loader that has some.
SECONDS_FOR_WORKERS = 5.0
NO_WORKERS = (
    "The script's loaders run without workers, so nothing is supervised. Give them some with "
    "steadyloader soak --workers N, or with num_workers."
)


class LoaderCheck(Protocol):
    def batch(self, positions: list[int], received: Digests) -> None: ...
    def end_of_epoch(self) -> None: ...


class Observer:
    """Starts the trainer, injects the faults, and runs the checks until the soak ends.

    The public attributes are the state of the run, for the display and the summary. `checks` are
    for the loaders of our trainer. A script's batches are checked in its own process.
    """

    def __init__(
        self, settings: SoakSettings, checks: Mapping[str, LoaderCheck], out: Path
    ) -> None:
        self.settings, self._checks, self._out = settings, checks, out
        self.resources = ResourceHistory(out / "watchdog")
        self.workers = WorkerGrowth()
        self.notices: list[str] = []  # for the terminal
        self._unsupervised_at = math.inf  # when a loader first ran without workers
        self.injector: Injector | None = None  # None until the run has started
        self.restarts: RestartCheck | None = None
        self.counts: Counter[str] = Counter()  # of the trainer's messages, by event
        self.scores: dict[str, float] = {}  # running means of the loss and the accuracy
        self.elapsed = self.worst_stall = self.last_batch_at = 0.0
        self.failure: CheckFailedError | None = None
        self.left_behind: list[str] | None = None  # None until the run has ended
        self._has_noted_the_end = False
        self.interrupted = False  # A signal handler sets it.
        self.script_ended = False  # by itself, and without an error
        self.subject: Subject | None = None
        self._started = self._looked = time.monotonic()
        # The trainers that are waiting for a batch, by pid: since when, and how long they may wait
        self._asking: dict[int, tuple[float, float]] = {}
        self._waits: deque[tuple[float, float]] = deque()

    @property
    def faults(self) -> int:
        return sum(t.fired for t in self.injector.tallies.values()) if self.injector else 0

    def run(self, show: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="soak-", ignore_cleanup_errors=True) as scratch:
            self._scratch = Path(scratch)
            (self._scratch / channel.POOLS).mkdir()
            subject = self.subject = self._subject = Subject(
                self.settings, self._out, self._scratch
            )
            try:
                while not (self.interrupted or self.script_ended or self._is_time_up()):
                    self._step(show)
                self._stop(show)
            except CheckFailedError as failure:
                self.failure = failure
            except Exception as error:  # A day's figures are worth keeping all the same.
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                self.failure = CheckFailedError(
                    "trainer", f"the observer could not go on: {error!r}"
                )
            finally:
                if self.injector is not None and self.restarts is not None:
                    with contextlib.suppress(OSError):
                        self.injector.stop(time.monotonic())
                    self._note_the_end()
                    self.restarts.close()
                self.left_behind = subject.end()

    def _is_time_up(self) -> bool:
        if self.injector is None:  # A script may load its data for long, or never use a pool.
            now, duration = time.monotonic(), self.settings.duration
            patience = (
                duration if self.counts["has_workers"] else min(SECONDS_FOR_WORKERS, duration)
            )
            is_unsupervised = now - self._unsupervised_at > patience and not self._asking
            is_late = now - self._started > START_SECONDS + duration
            return bool(self.settings.script) and (is_unsupervised or is_late)
        return self.elapsed >= self.settings.duration

    def _step(self, show: Callable[[], None]) -> None:
        subject = self._subject
        ended = subject.exit  # Read before the messages, so that none sent before the exit is lost.
        if message := subject.receive(LOOK_INTERVAL):
            self._heed(message)
        now = time.monotonic()
        if self.injector is not None and not ended:
            self.elapsed = now - self._started
        if not ended and subject.ending:
            self._await_exit(show)
        elif ended and not message:
            self.script_ended = bool(self.settings.script) and subject.succeeded
            if not self.script_ended:
                last = subject.output.strip().rpartition("\n")[2]
                who = "script" if self.settings.script else "trainer"
                raise CheckFailedError("trainer", f"the {who} {ended}{f': {last}' if last else ''}")
        elif now - self._looked >= LOOK_INTERVAL:
            self._looked = now
            self._look(now)
            show()

    def _heed(self, message: dict[str, Any]) -> None:
        event, pid, now = message["event"], message["pid"], time.monotonic()
        self.counts[event] += 1
        if event == "growth":
            home = self.injector and self.injector.pools.get(self.injector.homes.get(pid, ""))
            if loader := message["loader"] or (home and home.loader):
                self.workers.measured(loader, pid, Growth(*message["growth"]), message["repeats"])
            return
        if event == "waited":  # for something other than a batch of the epoch
            if self.injector is not None:
                self._note_wait(message["asked"], message["wait"])
            return
        if event == "unsupervised" and self.injector is None and self.counts[event] == 1:
            self._unsupervised_at = now
            self.notices += [NO_WORKERS] * (not self.counts["has_workers"])
        if self.injector is None and event in ("started", "batch"):
            self._started = now
            self.injector = Injector(self.settings, self._subject.tree, self._scratch, now)
            self.restarts = RestartCheck(self._subject.tree, self.injector, self.workers)
        limit = self.settings.stall_limit
        if event == "asked":
            self._asking[pid] = message["at"], limit + message["allowance"]
        elif self.settings.script:
            self._asking.pop(pid, None)
        elif event in ("started", "batch"):  # Our trainer sends no "asked": it asks again at once.
            self._asking[pid] = now, limit
        if event == "failed":
            raise CheckFailedError(message["check"], message["detail"])
        check = self._checks.get(message.get("loader", ""))
        if event == "epoch" and check:
            check.end_of_epoch()
        elif event == "batch":
            self.last_batch_at = now - self._started
            self._note_wait(message["asked"], message["wait"])
            if check:
                check.batch(message["positions"], message["digests"])
            for name in message.keys() & {"loss", "accuracy"}:
                mean = self.scores.get(name, message[name])
                self.scores[name] = mean + 0.01 * (message[name] - mean)

    def _note_wait(self, asked: float, wait: float) -> None:
        assert self.injector is not None
        if wait > NOTABLE_WAIT:
            wait = max(0.0, wait - self.injector.excused_between(asked, asked + wait))
            self._waits.append((asked, wait))
        self.worst_stall = max(self.worst_stall, wait)
        self.resources.waited(wait)
        if wait > (limit := self.settings.stall_limit):
            detail = f"a batch took {wait:.1f} s, and the limit is {limit:g} s"
            raise CheckFailedError("stalls", detail)

    def _look(self, now: float) -> None:
        """Do the periodic work: inject faults, judge restarts, take readings, detect a freeze."""
        subject, injector = self._subject, self.injector
        subject.tree.scan(now)
        if injector is None or self.restarts is None:
            since = min((at for at, _ in self._asking.values()), default=now)
            if now - (since if self.settings.script else self._started) > START_SECONDS:
                subject.print_stacks(self._asking or subject.tree.living()[:1])
                raise CheckFailedError("trainer", f"no first batch came in {START_SECONDS:.0f} s")
            return
        if subject.ending:
            return
        injector.step(now, self.counts["batch"])
        self.restarts.step(now)
        while self._waits:
            injector.blame(*self._waits.popleft())
        self.resources.step(
            subject.tree,
            self.elapsed,
            self.counts["batch"],
            self.faults,
            injector.is_calm(),
            injector.planted.trainers,
        )
        for pid, (since, limit) in list(self._asking.items()):
            if (silence := now - since - injector.excused_between(since, now)) <= limit + SILENCE:
                continue
            if message := subject.receive(0):  # It may be the observer that was held up.
                self._heed(message)
                return
            if not subject.tree.alive(pid):  # A script may end a process of its own at any time.
                del self._asking[pid]
                continue
            self.worst_stall, self.elapsed = silence, since - self._started
            self.resources.cut_at(self.elapsed)  # The run counts only up to its last batch.
            injector.blame(since, silence)
            subject.print_stacks([pid])
            raise CheckFailedError(
                "stalls", f"the trainer froze: no batch came for {silence:.0f} s"
            )

    def _stop(self, show: Callable[[], None]) -> None:
        """Have the trainer end by itself, with whatever faults are still in progress."""
        subject, now = self._subject, time.monotonic()
        if self.injector is not None and self.restarts is not None:
            self.injector.stop(now)
            if self.settings.script or not subject.ending:
                subject.tree.scan(now)
                self.injector.read_pools(now)
                self.restarts.step(now, last=True)
            stall, last_batch = (
                self.restarts.stall,
                time.time() - (self.elapsed - self.last_batch_at),
            )
            if stall is not None and stall.time > last_batch and not self.script_ended:
                raise CheckFailedError("stalls", stall.describe())
        if self.script_ended or (self.interrupted and not self.settings.script):
            return
        self._note_the_end()
        subject.ask_to_stop()
        self._await_exit(show)
        if (ended := subject.exit) and not (subject.succeeded or self.settings.script):
            raise CheckFailedError("trainer", f"at its end, the trainer {ended}")

    def _note_the_end(self) -> None:
        if self.injector is not None and not self._has_noted_the_end:
            self._has_noted_the_end = True
            self.injector.planted.note_the_end()

    def _await_exit(self, show: Callable[[], None]) -> None:
        """Read the trainer's messages until it exits. Its pools end too, so judge no restart."""
        subject, since = self._subject, time.monotonic()
        if self.injector is not None:
            self.injector.stop(since)
        patience = self.settings.stall_limit + STOP_SECONDS
        while not subject.exit:
            if message := subject.receive(LOOK_INTERVAL):
                self._heed(message)
            if (now := time.monotonic()) - self._looked >= LOOK_INTERVAL:
                self._looked = now
                subject.tree.scan(now)
                show()
            if now - since > (STOP_SECONDS_AFTER_CTRL_C if self.interrupted else patience):
                if self.interrupted or self.settings.script:  # A script may ignore SIGTERM.
                    return
                subject.print_stacks(self._asking)
                detail = f"the trainer was to end, but had not in {patience:g} s"
                raise CheckFailedError("trainer", detail)
