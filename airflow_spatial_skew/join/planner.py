"""Choosing a strategy and a task count from the estimates."""

from collections.abc import Callable, Mapping
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.geometry.index import BoxIndex
from airflow_spatial_skew.join import cost
from airflow_spatial_skew.join.cost import Estimate
from airflow_spatial_skew.join.nearest.cost import estimate_nearest
from airflow_spatial_skew.join.nearest.ranker import Ranker
from airflow_spatial_skew.join.nearest.task import NearestTask
from airflow_spatial_skew.join.request import MAX_PARTITIONS, JoinOptions
from airflow_spatial_skew.join.result import ASKED_FOR, PlanRecord
from airflow_spatial_skew.join.sample import Sample, compared_in
from airflow_spatial_skew.join.settle import Settler
from airflow_spatial_skew.join.spec import JoinSpec
from airflow_spatial_skew.join.strategies import broadcast, nearby, partitioned, salted
from airflow_spatial_skew.join.strategies.base import AUTO_BROADCAST_BYTES, Decision, HotKeys
from airflow_spatial_skew.join.strategies.tiles import equal_grid
from airflow_spatial_skew.join.task import Task
from airflow_spatial_skew.tables.sources import TASK_BYTES

TASK_COST = 20e9
WORTH_A_TASK = 0.5e9
MAX_BROADCAST_BYTES = 1 << 30
AUTO_BROADCAST_ROWS = 100_000
"""Every chunk of the probe side is searched once for each of these rows."""
_OVER_BYTES = f"over the {AUTO_BROADCAST_BYTES >> 20} MB that are broadcast"


class Kind(NamedTuple):
    """What differs between a join on a predicate and a nearest join."""

    estimate: Callable[[JoinSpec, tuple[Sample, Sample]], Estimate]
    planners: Mapping[str, Callable[[JoinSpec, Estimate, PlanRecord, HotKeys | None], Decision]]
    task: type[Task]
    settler: type[Settler]
    tasks_per_settling_task: int


PLANNERS = {"broadcast": broadcast.plan, "partitioned": partitioned.plan, "salted": salted.plan}
_BY_PREDICATE = Kind(cost.estimate, PLANNERS, Task, Settler, 8)
_NEAREST = Kind(estimate_nearest, PLANNERS | {"partitioned": nearby.plan}, NearestTask, Ranker, 2)


def kind_of(spec: JoinSpec) -> Kind:
    return _NEAREST if spec.ranking else _BY_PREDICATE


@cache
def warm_up() -> None:
    """Load the compiled loops that planning needs."""
    index = BoxIndex(boxes := np.zeros((1, 4)))
    list(index.overlaps(index))
    equal_grid(boxes[0], 2).reached_by(boxes)


def decide(spec: JoinSpec, estimate: Estimate, slots: int, hot: HotKeys | None = None) -> Decision:
    (name, reason), tasks = choose(spec, estimate), task_count(spec.options, estimate, slots)
    record = PlanRecord(
        strategy=name,
        reason=reason,
        tasks=tasks,
        estimated_rows=estimate.candidates,
        crs=compared_in(spec, estimate.samples),
    )
    return kind_of(spec).planners[name](spec, estimate, record, hot)


def choose(spec: JoinSpec, estimate: Estimate) -> tuple[str, str]:
    options, small = spec.options, estimate.build_side
    size, rows = estimate.samples[small].total_bytes, estimate.samples[small].rows
    described = f"{spec.sides[small].label} has {rows:,} rows and about {size / 1e6:,.0f} MB"
    if options.strategy == "broadcast" and size > MAX_BROADCAST_BYTES:
        subject = "The right side cannot" if spec.ranking else "Neither side can"
        raise BadInput(f"{subject} be broadcast: {described}, and the limit is 1 GB. Use strategy='auto'.")
    if options.strategy != "auto":
        return options.strategy, ASKED_FOR
    if options.hot_keys or options.salt_buckets:
        return "salted", "hot keys or their buckets were given"
    if spec.ranking and size <= AUTO_BROADCAST_BYTES:
        return "broadcast", f"{described}, so each worker can hold it, and nothing is shuffled"
    if spec.ranking:
        is_by_key = options.on and not nearby.bounds_every_key(estimate, spec.ranking.k)
        return "salted" if is_by_key else "partitioned", f"{described}, {_OVER_BYTES}"
    # Without geometry, a chunk's keys are looked up in a hash table, which is far cheaper than a search.
    most_rows = AUTO_BROADCAST_ROWS * (1 if options.spatial_predicate else 5)
    if size <= AUTO_BROADCAST_BYTES and rows <= most_rows:
        return "broadcast", f"{described}, so each worker can hold it, and nothing is shuffled"
    over = _OVER_BYTES if size > AUTO_BROADCAST_BYTES else f"over the {most_rows:,} rows that are broadcast"
    reason = f"{described}, {over}, and {spec.sides[1 - small].label} has no fewer bytes"
    return "partitioned" if options.spatial_predicate else "salted", reason


def task_count(options: JoinOptions, estimate: Estimate, slots: int) -> int:
    """Enough to bound each task's memory and time, and to fill the cluster in whole waves."""
    volume = sum(sample.total_bytes for sample in estimate.samples)
    tasks = max(volume / TASK_BYTES, estimate.total / TASK_COST, min(2 * slots, estimate.total / WORTH_A_TASK), 1)
    return options.partitions or min(ceil(tasks / slots) * slots, MAX_PARTITIONS)
