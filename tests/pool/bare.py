"""A real pool whose jobs are plain functions, so that no process has to import torch."""

import dataclasses
import pickle
import queue

from steadyloader._memory.parcel import Parcel, pack
from steadyloader._pool.client import Job, Pool, Reply
from steadyloader._pool.messages import Limits, Program
from steadyloader._pool.threads import Threads

LIMITS = Limits(
    workers=1,
    batch_timeout=None,
    heartbeat_interval=0.2,
    heartbeat_timeout=60.0,
    start_timeout=120.0,
    max_attempts=1,
    hedge=False,
    memory_growth=1 << 30,
    descriptor_growth=64,
    memory_ceiling=1 << 32,
)


class Calls:
    def load(self, _worker_id):
        def run(payload, slot):
            function, arguments = payload.load()
            return pack(function(*arguments), slot.put)

        return run


class BarePool:
    def __init__(self, files=(), **limits):
        self.incidents, self._thread = [], Threads("steadyloader-pool", 1)
        self.pool = Pool(
            dataclasses.replace(LIMITS, **limits),
            ("builtins", "int", ()),
            frozenset(files),
            self.incidents.append,
            self._thread,
            {},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close()
        self._thread.close()

    def submit(self, function, *arguments, put=None):
        """Return a queue that the answer will be put in."""
        program, answers = Program(0, Parcel(pickle.dumps(Calls()))), queue.SimpleQueue()
        payload = pack((function, arguments), put)
        self.pool.submit(Job(program, "call", None, payload, answers.put))
        return answers

    def call(self, function, *arguments, put=None):
        """Return what the function returns in a worker, which must be small."""
        answer = self.submit(function, *arguments, put=put).get(timeout=120)
        assert isinstance(answer, Reply), answer
        answer.release()
        return pickle.loads(answer.parcel.head)
