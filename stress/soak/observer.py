"""One soak from start to end, as seen from outside the trainer."""

import contextlib
import tempfile
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stress.soak.batches import BatchCheck
from stress.soak.footprint import Footprint
from stress.soak.injector import Injector, Pids
from stress.soak.plan import Plan
from stress.soak.restarts import RestartCheck
from stress.soak.subject import Subject
from stress.soak.tally import Failure
from stress.soak.workload import TEST, TRAIN, Workload

LOOK_INTERVAL = 0.1
NOTABLE_WAIT = 0.02
# A silent trainer may only be in its model, so it counts as frozen this long past the stall limit.
SILENCE = 10.0
START_SECONDS, STOP_SECONDS = 1800.0, 60.0


class Observer:
    """Its public attributes are the state of the run, for the display and the summary."""

    def __init__(self, plan: Plan, workload: Workload, out: Path) -> None:
        self.plan, self._out = plan, out
        self.checks = {
            name: BatchCheck(workload, name, plan.loader == "steady") for name in (TRAIN, TEST)
        }
        self.footprint = Footprint(out / "watchdog")
        self.injector: Injector | None = None
        self.restarts: RestartCheck | None = None
        self.counts: Counter[str] = Counter()  # of the trainer's messages, by event
        self.scores: dict[str, float] = {}  # running means of the loss and the accuracy
        self.elapsed = self.worst_stall = 0.0
        self.failure: Failure | None = None
        self.left_behind: list[str] | None = None  # None until the run has ended
        self.output = ""
        self.interrupted = False  # A signal handler sets it.
        self._started = self._heard = self._looked = time.monotonic()
        self._waits: deque[tuple[float, float]] = deque()

    @property
    def faults(self) -> int:
        return sum(t.fired for t in self.injector.tallies.values()) if self.injector else 0

    def run(self, show: Callable[[], None]) -> None:
        with contextlib.ExitStack() as self._cleanup:
            self._scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            subject = self._subject = Subject(self.plan, self._out, self._scratch)
            try:
                while not self.interrupted and self.elapsed < self.plan.duration:
                    self._step(show)
                self._stop(show)
            except Failure as failure:
                self.failure = failure
            except Exception as error:  # A day's figures are worth keeping all the same.
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                self.failure = Failure("trainer", f"the observer could not go on: {error!r}")
            finally:
                if self.injector is not None:
                    self.injector.stop(time.monotonic())
                self.left_behind = subject.end()
                self.output = subject.output

    def _step(self, show: Callable[[], None]) -> None:
        subject = self._subject
        ended = subject.exit  # Read before the messages, so that none sent before the exit is lost.
        if message := subject.receive(LOOK_INTERVAL):
            self._heed(message)
        now = time.monotonic()
        if self.injector is not None:
            self.elapsed = now - self._started
        if not ended and subject.ending:
            self._await_exit(show)
        elif ended and not message:
            subject.receive(LOOK_INTERVAL)
            last = subject.output.strip().rpartition("\n")[2]
            raise Failure("trainer", f"the trainer {ended}{f': {last}' if last else ''}")
        elif now - self._looked >= LOOK_INTERVAL:
            self._looked = now
            self._look(now)
            show()

    def _heed(self, message: dict[str, Any]) -> None:
        event, now = message["event"], time.monotonic()
        self.counts[event] += 1
        if event == "started":
            self._started = self._heard = now
            self.injector = Injector(self.plan, self._subject.tree, self._scratch, now)
            self.restarts = RestartCheck(self._subject.tree, self.injector, self._cleanup)
        elif event == "pool" and self.injector and self.restarts:
            self.injector.pools[message["loader"]] = Pids(*message["pids"])
            self.restarts.follow(message["log"])
        elif event == "epoch":
            self.checks[message["loader"]].end_of_epoch()
        elif event == "batch":
            self._heard = now
            self._note_wait(message["asked"], message["wait"])
            self.checks[message["loader"]].batch(message["positions"], message["digest"])
            for name in message.keys() & {"loss", "accuracy"}:
                mean = self.scores.get(name, message[name])
                self.scores[name] = mean + 0.01 * (message[name] - mean)

    def _note_wait(self, asked: float, wait: float) -> None:
        self.worst_stall = max(self.worst_stall, wait)
        self.footprint.waited(wait)
        if wait > NOTABLE_WAIT:
            self._waits.append((asked, wait))
        if wait > (limit := self.plan.stall_limit):
            raise Failure("stalls", f"a batch took {wait:.1f} s, and the limit is {limit:g} s")

    def _look(self, now: float) -> None:
        tree, injector = self._subject.tree, self.injector
        tree.scan(now)
        if injector is None and now - self._started > START_SECONDS:
            self._subject.print_stacks()
            raise Failure("trainer", f"no first batch came in {START_SECONDS:.0f} s")
        if injector is None or self.restarts is None or self._subject.ending:
            return
        injector.step(now, self.counts["batch"])
        self.restarts.step(now)
        while self._waits:
            injector.blame(*self._waits.popleft())
        self.footprint.step(tree, self.elapsed, self.counts["batch"], self.faults, injector.calm)
        if (silence := now - self._heard) > self.plan.stall_limit + SILENCE:
            if message := self._subject.receive(0):  # It may be the observer that was held up.
                self._heed(message)
                return
            self.worst_stall, self.elapsed = silence, self._heard - self._started
            self.footprint.cut_at(self.elapsed)  # It lasted until its last batch.
            injector.blame(self._heard, silence)
            self._subject.print_stacks()
            raise Failure("stalls", f"the trainer froze: no batch came for {silence:.0f} s")

    def _stop(self, show: Callable[[], None]) -> None:
        """Have the trainer end by itself, with whatever faults are still in progress."""
        subject, now = self._subject, time.monotonic()
        if self.injector is None or self.restarts is None:
            return
        self.injector.stop(now)
        if not subject.ending:
            self.restarts.step(now, last=True)
        if self.interrupted:
            return
        subject.ask_to_stop()
        self._await_exit(show)
        if (ended := subject.exit) and not subject.succeeded:
            raise Failure("trainer", f"at its end, the trainer {ended}")

    def _await_exit(self, show: Callable[[], None]) -> None:
        """Read an ending trainer's last messages. Its pools end too, so restarts go unjudged."""
        subject, now = self._subject, time.monotonic()
        if self.injector is not None:
            self.injector.stop(now)
        patience = self.plan.stall_limit + STOP_SECONDS
        until = now + patience
        while not subject.exit and not self.interrupted:
            while message := subject.receive(LOOK_INTERVAL):
                self._heed(message)
                if time.monotonic() > until or self.interrupted:
                    break
            subject.tree.scan(time.monotonic())
            show()
            if time.monotonic() > until:
                subject.print_stacks()
                raise Failure("trainer", f"the trainer was to end, but had not in {patience:g} s")
