"""RelBench's own graph, tasks and recommendation loader, on a generated database.

It is a script for `steadyloader run`. Workers import RelBench's subclass of `NodeLoader` by name,
so they must have the replacements too.
"""

import os
import random

import numpy as np
import pandas as pd
import torch
from relbench.base import Database, Dataset, EntityTask, RecommendationTask, Table, TaskType
from relbench.modeling import graph
from relbench.modeling.loader import LinkNeighborLoader
from torch_frame import stype
from torch_geometric.loader import NeighborLoader

from steadyloader import supervise
from tests.graphs import assert_faithful, assert_same
from tests.loaders.replaced import epoch_with_a_death

CUSTOMERS, PRODUCTS, REVIEWS = 40, 15, 400
KEYS = {"customer_id": "customer", "product_id": "product"}


class Shop(Dataset):
    """RelBench 3 no longer ships its fake dataset. This one has the same kind of tables."""

    val_timestamp, test_timestamp = pd.to_datetime([320, 360], unit="D").as_unit("ns")

    def make_db(self):
        rng, tables = np.random.default_rng(0), {}
        reviews = {"time": pd.to_datetime(np.arange(REVIEWS), unit="D").as_unit("ns")}
        for (key, name), count in zip(KEYS.items(), (CUSTOMERS, PRODUCTS), strict=True):
            rows = pd.DataFrame({key: np.arange(count), "value": np.arange(count) * 1.0})
            tables[name], reviews[key] = Table(rows, {}, key), rng.integers(count, size=REVIEWS)
        rows = pd.DataFrame({**reviews, "value": np.arange(REVIEWS) * 1.0})
        return Database({**tables, "review": Table(rows, KEYS, time_col="time")})


class NextMonth:
    time_col, timedelta = "time", pd.Timedelta(days=30)

    def make_table(self, db, timestamps):
        reviews, rows = db.table_dict["review"].df, []
        for time in timestamps:
            soon = reviews[(reviews.time > time) & (reviews.time <= time + self.timedelta)]
            groups = soon.groupby("customer_id").product_id
            rows += [(time, who, sorted(set(what)), len(what)) for who, what in groups]
        table = pd.DataFrame(rows, columns=["time", *KEYS, "count"])
        return Table(table.astype({"time": "datetime64[ns]"}), KEYS, time_col="time")


class Activity(NextMonth, EntityTask):
    task_type = TaskType.REGRESSION
    entity_table, entity_col, target_col = "customer", "customer_id", "count"


class Purchases(NextMonth, RecommendationTask):
    task_type = TaskType.RECOMMENDATION
    src_entity_table, src_entity_col = "customer", "customer_id"
    dst_entity_table, dst_entity_col = "product", "product_id"


def make_graph():
    columns = {name: {"value": stype.numerical} for name in ("customer", "product", "review")}
    return graph.make_pkey_fkey_graph(Shop().get_db(), columns)[0]


def checked(batch, data, seed_type):
    """Return it with plain tensors for its frames, once it is known to hold no later review."""
    assert_faithful(batch, data)
    reviews = batch["review"]
    assert (reviews.time <= batch[seed_type].seed_time[reviews.batch]).all()
    for store in batch.node_stores:
        store.tf = store.tf.feat_dict[stype.numerical]
        assert store.tf.flatten().tolist() == store.n_id.tolist()
    return batch


def entity_task(data):
    task = Activity(Shop())
    table = graph.get_node_train_table_input(task.get_table("train"), task)

    def epoch(workers, take):
        torch.manual_seed(0)
        with NeighborLoader(
            data,
            num_neighbors=[4, 2],
            time_attr="time",
            input_nodes=table.nodes,
            input_time=table.time,
            transform=table.transform,
            batch_size=16,
            shuffle=True,
            num_workers=workers,
        ) as loader:
            return [checked(batch, data, "customer") for batch in take(loader)]

    batches = epoch(2, epoch_with_a_death)
    assert_same(batches, epoch(0, list))
    assert len(batches) > 10 and sum(batch["review"].num_nodes for batch in batches) > 100
    assert sum(batch["customer"].y.sum() for batch in batches) == table.target.sum()
    print("entity: the same batches")


def recommendation_task(data, share_same_time):
    task = Purchases(Shop())
    table = graph.get_link_train_table_input(task.get_table("train"), task, PRODUCTS)

    def epoch(workers, take):
        torch.manual_seed(0)
        random.seed(0)
        loader = LinkNeighborLoader(
            data,
            num_neighbors=[4, 2],
            time_attr="time",
            **table._asdict(),
            share_same_time=share_same_time,
            batch_size=8,
            shuffle=not share_same_time,
            num_workers=workers,
        )
        with supervise(loader, seed=1) as loader:
            kinds = "customer", "product", "product"
            return [list(map(checked, three, [data] * 3, kinds)) for three in take(loader)]

    batches = epoch(2, epoch_with_a_death)
    assert_same(batches, epoch(0, list))
    assert len(batches) > 10 and len({tuple(b[2]["product"].n_id.tolist()) for b in batches}) > 10
    print("recommendation: the same batches")


os.environ["PYTHONPATH"] = "/elsewhere"  # The workers must not depend on what a script leaves here.
entity_task(data := make_graph())
recommendation_task(data, share_same_time=True)
