"""What each task did: our own counts, joined to the times that Spark measured."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import uuid4

from pyspark import Accumulator, AccumulatorParam, SparkContext, TaskContext

from airflow_spatial_skew import LOADED_AT
from airflow_spatial_skew.cluster.worker import hasten_later_tasks
from airflow_spatial_skew.metrics.status import read_stage
from airflow_spatial_skew.model.tasks import ClusterShape, StageRecord

A = TypeVar("A")
B = TypeVar("B")
Counts = dict[str, float]
_Reports = dict[tuple[int, int], tuple[str, Counts]]

JOIN_STAGE = "join"
_new_worker = True


class _Latest(AccumulatorParam[_Reports]):
    """Keyed by stage and partition, so that a retried task is not counted twice."""

    def zero(self, value: _Reports) -> _Reports:
        return {}

    def addInPlace(self, value1: _Reports, value2: _Reports) -> _Reports:
        value1.update(value2)
        return value1


@contextmanager
def setting_up(counts: Counts) -> Iterator[None]:
    start = time.monotonic()
    yield
    counts["setup_seconds"] += time.monotonic() - start


@dataclass(frozen=True)
class Meter:
    reports: Accumulator[_Reports]

    @classmethod
    def of(cls, context: SparkContext) -> "Meter":
        return cls(context.accumulator({}, _Latest()))

    def counting(self, stage: str, work: Callable[[A, Counts], Iterable[B]]) -> Callable[[A], Iterator[B]]:
        """`work` adds to the counts, under the names of `TaskRecord`'s fields."""

        def run(items: A) -> Iterator[B]:
            counts: Any = Counter({"setup_seconds": loading_seconds()})
            yield from work(items, counts)
            if task := TaskContext.get():
                self.reports.add({(task.stageId(), task.partitionId()): (stage, dict(counts))})

        return run

    def annotate(self, stage: StageRecord) -> StageRecord:
        reports = [self.reports.value.get((stage.stage_id, task.partition)) for task in stage.tasks]
        name = next((report[0] for report in reports if report), stage.name)
        tasks = [
            task.model_copy(update=report[1]) if report else task
            for task, report in zip(stage.tasks, reports, strict=True)
        ]
        return stage.model_copy(update={"name": name, "is_join": stage.is_join or name == JOIN_STAGE, "tasks": tasks})


def loading_seconds() -> float:
    """How long this worker has taken to load our code, the first time that it is asked."""
    global _new_worker
    hasten_later_tasks()
    was_new, _new_worker = _new_worker, False
    return time.monotonic() - LOADED_AT if was_new else 0


class Watch:
    """The stages that this thread runs inside a `with` block."""

    def __init__(self, context: SparkContext) -> None:
        self._context, self._tag = context, f"spatial-skew-{uuid4().hex}"

    def __enter__(self) -> "Watch":
        self._context.addJobTag(self._tag)
        return self

    def __exit__(self, *_: object) -> None:
        self._context.removeJobTag(self._tag)

    def stages(self) -> list[StageRecord]:
        """From the driver's status store, which needs neither the UI nor an event log."""
        jvm: Any = self._context._jvm
        spark = _scala_context(self._context)
        spark.listenerBus().waitUntilEmpty()
        tracker, store = spark.statusTracker(), spark.statusStore()
        jobs = [tracker.getJobInfo(job) for job in tracker.getJobIdsForTag(self._tag)]
        stage_ids = sorted({stage for job in jobs if job.isDefined() for stage in job.get().stageIds()})
        writer = jvm.org.apache.spark.status.api.v1.JacksonMessageWriter().mapper()
        no_quantiles = self._context._gateway.new_array(jvm.double, 0)  # type: ignore[union-attr]
        replies = (store.stageData(stage, True, jvm.java.util.ArrayList(), False, no_quantiles) for stage in stage_ids)
        # In a long session, the store forgets skipped stages first, even those of a job that has just run.
        stages = (read_stage(json.loads(writer.writeValueAsString(each))) for each in replies if not each.isEmpty())
        return [stage for stage in stages if stage.tasks]


def _scala_context(context: SparkContext) -> Any:
    return context._jsc.sc()


def task_slots(context: SparkContext) -> int:
    """How many tasks the cluster runs at once, counting executors that have been asked for but not yet come."""
    conf = context.getConf()

    def number(key: str, default: int) -> int:
        return int(conf.get(key, str(default)))

    executors = number("spark.executor.instances", 0)
    if conf.get("spark.dynamicAllocation.enabled", "false") == "true":
        executors = min(max(executors, number("spark.dynamicAllocation.maxExecutors", 0)), 256)
    asked = max(executors * number("spark.executor.cores", 1), number("spark.cores.max", 0))
    return max(max(context.defaultParallelism, asked) // number("spark.task.cpus", 1), 1)


def cluster_shape(context: SparkContext) -> ClusterShape:
    executors = _scala_context(context).statusStore().executorList(True)
    cores = [executors.apply(at).maxTasks() for at in range(executors.size())]
    return ClusterShape(
        master=context.master,
        spark_version=context.version,
        application_id=context.applicationId,
        executors=sum(map(bool, cores)),
        cores=sum(cores) or context.defaultParallelism,
    )
