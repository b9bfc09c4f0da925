"""Train while one worker is killed and one hangs, and compare the batches with a clean run's."""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from steadyloader import SteadyLoader, Watchdog
from stress.digest import digest
from stress.faults import Saboteur
from stress.graphs import learnable
from stress.model import Model

EPOCHS = 5
FAULTS = {40: ("kill", "Killing a worker."), 120: ("sleep", "Making a worker hang.")}


def configure(_parser: argparse.ArgumentParser) -> None:
    pass


def main(_arguments: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("steadyloader").setLevel(logging.INFO)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    data = learnable()
    is_training = data["paper"].train_mask
    options: dict[str, Any] = {
        "input_nodes": ("paper", is_training),
        "batch_size": 128,
        "shuffle": True,
        "seed": 0,
    }
    model = Model(data, "paper")
    print(f"Training on {data.num_nodes:,} nodes and {data.num_edges:,} edges, with 2 workers.")

    seen: list[str] = []
    orders = []
    with tempfile.TemporaryDirectory() as folder, logging_redirect_tqdm():
        saboteur = Saboteur(Path(folder))
        # By default a worker that sleeps has 30 s to wake, which is longer than this demo.
        watchdog = Watchdog(batch_timeout=2)
        loader = SteadyLoader(
            data, [5, 5], transform=saboteur, num_workers=2, watchdog=watchdog, **options
        )
        with loader, tqdm(total=EPOCHS * len(loader), unit="batch", mininterval=0.5) as bar:
            for _ in range(EPOCHS):
                for batch in loader:
                    if len(seen) in FAULTS:
                        fault, announcement = FAULTS[len(seen)]
                        bar.write(announcement)
                        orders.append(saboteur.order(fault))
                    seen.append(digest(batch))
                    bar.set_postfix(loss=f"{model.learn(batch):.3f}", refresh=False)
                    bar.update()
            stats = loader.stats()
        fired = sum(saboteur.fired_in(order) is not None for order in orders)

    with torch.no_grad():
        held_out = SteadyLoader(data, [5, 5], ("paper", ~is_training), batch_size=1024)
        right = sum(int((s.argmax(1) == y).sum()) for s, y in map(model, held_out))
    clean = SteadyLoader(data, [5, 5], **options)
    expected = [digest(batch) for _ in range(EPOCHS) for batch in clean]
    same = sum(a == b for a, b in zip(seen, expected, strict=True))

    print(f"Test accuracy: {right / len(held_out.dataset):.3f}")
    print(f"Faults fired: {fired}. Workers replaced: {stats.restarts}.")
    print(f"{same} of {len(expected)} batches are bit-identical to a clean run's without workers.")
    print(f"Read the watchdog's account with: steadyloader report {stats.log_path}")
    return 0 if same == len(expected) and fired == len(FAULTS) else 1
