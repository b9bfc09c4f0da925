"""The kinds of work that a soak can do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    about: str
    batch_size: int = 32
    fanout: tuple[int, ...] = (2, 2)
    batches: int = 200  # in an epoch, at most


PROFILES = {
    "default": Profile("node classification"),
    "temporal": Profile("neighbours no later than the seed"),
    "link": Profile("link prediction with negatives"),
    "transform": Profile("a random transform that logs, and short epochs", batches=100),
    "relational": Profile("tables as TensorFrames, with seed times", 128, (16, 8), batches=50),
    "supervise": Profile("supervise() on a DataLoader of small graphs", 16, batches=50),
    "large": Profile("150 MB batches from 42 million edges", 1024, (10, 10), batches=20),
    "sampling": Profile("no model, for the most batches an hour"),
}
