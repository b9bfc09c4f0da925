"""A user's module of transforms, with the habits of real ones."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import os
import sqlite3
import sys
import threading
import time
from random import random, shuffle

import installed
import numpy as np
import torch
from numpy.random import rand

parser = argparse.ArgumentParser()
parser.add_argument("--p", type=float, default=0.0)
ARGS = parser.parse_args()
DROPOUT = torch.nn.Dropout(ARGS.p)
LOG = open("notes.txt", "w", buffering=1)  # noqa: SIM115
TABLE = open(__file__, "rb")  # noqa: SIM115
LOCK = threading.Lock()
DATABASE = sqlite3.connect(":memory:")
logging.basicConfig(filename="run.log", filemode="w", level=logging.INFO, format="%(message)s")

MEAN, VOCABULARY, COUNTS, SCALE = torch.zeros(2), {}, collections.defaultdict(int), np.float32(1)
STEPS = 0
ONLY_FOUND_BY_NAME = 0


@dataclasses.dataclass
class Settings:
    width: int = 1


SETTINGS = Settings()


class Normalise:
    shift = 0

    def __call__(self, batch):
        state = VOCABULARY.get(49_999), COUNTS["a"], float(SCALE), SETTINGS.width, self.shift
        return MEAN.tolist(), *state

    def report(self):
        return DATABASE.execute("select 1")


def arguments(batch):
    return DROPOUT.p, sys.argv[1:]


def writes(batch):
    with LOCK:
        print("from a batch", file=LOG)
        logging.info("logged in a batch")
    TABLE.seek(3)
    return TABLE.read(8).decode()


def queries(batch):
    return DATABASE.execute("select 7").fetchone()[0]


def imports_inside(batch):
    from toolkit import settings

    return settings.LEVEL, settings.relative()


def imports_for_the_first_time(batch):
    import late

    return late.LEVEL


def dispatches(batch):
    try:
        return getattr(sys.modules[__name__], "ONLY_FOUND" + "_BY_NAME", "default")
    except BaseException:
        return "swallowed"


def draws(batch):
    shuffle(order := list(range(9)))
    return order, random(), rand()


@functools.cache
def options():
    return {"depth": 1}


@functools.lru_cache(maxsize=8)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def describe(value):
    return "something"


describe.register(int, lambda value: "a number")


class Planet(enum.Enum):
    EARTH = 3, "blue"

    def __init__(self, place, colour):
        self.colour = colour


class Registered:
    kinds = {}  # noqa: RUF012

    def __init_subclass__(cls):
        cls.kinds[cls.label] = cls


class Ornate(Registered):
    label = "ornate"

    @functools.cached_property
    def planet(self):
        return Planet.EARTH

    @torch.no_grad()
    def __call__(self, batch):
        found = options()["depth"], fibonacci(10), describe(1), self.planet.colour
        return *found, list(self.kinds), self.planet is Planet.EARTH, torch.is_grad_enabled()


def uses_a_library(batch):
    return installed.Scale()(batch), installed.or_default(), batch.patched()


def variables(batch):
    return os.environ.get("PHASE"), os.environ.get("DOOMED"), str(torch.ones(1).dtype)


@functools.lru_cache(maxsize=4, typed=True)
def projection(width, *, scale=1):
    return [scale * random() for _ in range(width)]


@functools.cache
def section(name):
    return {}


CONTEXT = threading.local()


class Step:
    pass


class Crop(Step):
    pass


def __getattr__(name):
    if name != "COMPUTED":
        raise AttributeError(name)
    return 17


def remembers(batch):
    return projection(2, scale=0.5) == section("drawn")["first"], CONTEXT.phase


def looks_around(batch):
    return [step.__name__ for step in Step.__subclasses__()], sys.modules[__name__].COMPUTED


def process_settings(batch):
    os.umask(umask := os.umask(0))
    return umask, time.strftime("%H", time.localtime(0)), sys.getrecursionlimit()
