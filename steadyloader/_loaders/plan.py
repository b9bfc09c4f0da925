"""Decides where each stage of a batch runs: in a worker, on a thread, or on the calling thread.

`TABLE` gives each stage its usual place, and the obstacles that keep the stage on the calling
thread instead. A loader's source says which stages it has, and which obstacles hold right now.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from steadyloader._engine.stages import Place, Stage
from steadyloader._pool.worker.context import StageFunction
from steadyloader._watch.notices import Unsupervised


@dataclass(frozen=True, eq=False)
class Obstacle:
    reason: str  # why a stage runs in the trainer; a warning puts it after "because"
    remedy: str = ""  # advice for the warning; empty if the user asked for this behaviour
    bars_threads: bool = True  # False keeps a stage out of workers, but allows a trainer's thread.


_INDEX_LATER = (
    "To have it supervised, keep such tensors apart, and index them in the training step."
)
NO_WORKERS = Obstacle("there are no workers")
FILTERS_LATE = Obstacle("filter_per_worker is False")
STORE_ON_A_DEVICE = Obstacle("the store holds GPU tensors or gradients", _INDEX_LATER, False)
GRAPH_ON_A_DEVICE = Obstacle("the graph has GPU tensors or gradients", _INDEX_LATER, False)
EDITED = Obstacle(
    "the script edits the graph or its store in mid-epoch",
    "The next iter() is supervised again; to keep it so, edit only between epochs.",
)
# Workers that make whole batches still have the graph from before the edit, so no stage uses them.
FORKS_ARE_STALE = Obstacle(EDITED.reason, EDITED.remedy)

NO_POOL = frozenset([NO_WORKERS, FORKS_ARE_STALE])
# The obstacles under which a batch's features must be gathered in the trainer's process.
FEATURES_STAY = frozenset([FILTERS_LATE, STORE_ON_A_DEVICE, GRAPH_ON_A_DEVICE])
ANY = NO_POOL | FEATURES_STAY | {EDITED}


class Row(NamedTuple):
    name: str  # of the stage, in the log
    # The usual place of the stage, for each kind of worker. User workers have the script's code and
    # data. Clean workers have neither the seeds nor the features, so the stages that need those
    # stay in the trainer. A stage with `user_code` always gets user workers.
    with_clean_workers: Place
    with_user_workers: Place
    obstacles: frozenset[Obstacle]
    user_code: str = ""  # What a warning calls the stage, if the stage is the user's code.


WORKER, THREAD, CALLER = Place.WORKER, Place.THREAD, Place.CALLER
_SAMPLER = "the sampler or collate_fn"

# In the order in which a batch passes through the stages. No loader has all of them.
TABLE = {
    # A dataset under `supervise()`
    "fetch": Row("fetch", WORKER, WORKER, NO_POOL, "the dataset"),
    # A loader's own `collate_fn`. It makes the whole batch, or only samples if "filter" follows.
    "collate_fn": Row("sample", WORKER, WORKER, ANY, _SAMPLER),
    "sampling collate_fn": Row("sample", WORKER, WORKER, NO_POOL, _SAMPLER),
    # A graph loader whose batches do not pass through `collate_fn`
    "seeds": Row("seeds", CALLER, WORKER, NO_POOL),
    "sample": Row("sample", WORKER, WORKER, NO_POOL),
    "user's sample": Row("sample", WORKER, WORKER, NO_POOL, _SAMPLER),
    "read files": Row("read files", WORKER, WORKER, NO_POOL),
    "gather": Row("gather", THREAD, WORKER, ANY),
    "build": Row("build", CALLER, WORKER, ANY),
    "read stores": Row("read stores", WORKER, WORKER, ANY, "the feature store"),
    "transform": Row("transform", WORKER, WORKER, ANY, "the transform"),
    # This transform may need what `worker_init_fn` has set up, so it stays in workers after an
    # edit.
    "transform after init": Row("transform", WORKER, WORKER, ANY - {EDITED}, "the transform"),
    # "pin" precedes "filter": as in PyG, the result of a `filter_fn` that runs in the trainer is
    # not pinned, since it may be on a GPU already.
    "pin": Row("pin", CALLER, THREAD, NO_POOL | {EDITED}),
    "filter": Row("filter", WORKER, WORKER, frozenset([FILTERS_LATE]), "filter_fn"),
}


class Situation(NamedTuple):
    has_user_workers: bool
    obstacles: list[Obstacle]  # those in force now; a warning names the first that moves its stage

    def place_of(self, row: Row) -> tuple[Place, Obstacle | None]:
        usual = row.with_user_workers if self.has_user_workers else row.with_clean_workers
        for obstacle in self.obstacles:
            if obstacle in row.obstacles and (usual is WORKER or obstacle.bars_threads):
                return CALLER, obstacle
        return usual, None

    @property
    def pins_on_a_thread(self) -> bool:
        return self.place_of(TABLE["pin"]) == (THREAD, None)


def plan(functions: Mapping[str, StageFunction], situation: Situation) -> tuple[Stage, ...]:
    """Return a batch's stages, in order. `functions` has the keys of `TABLE` that are needed."""
    stages = []
    for key, row in TABLE.items():
        if key in functions:
            place, obstacle = situation.place_of(row)
            notice = None
            if row.user_code and obstacle:
                is_requested = not obstacle.remedy
                notice = Unsupervised(row.user_code, obstacle.reason, is_requested, obstacle.remedy)
            stages.append(Stage(row.name, functions[key], place, bool(row.user_code), notice))
    return tuple(stages)
