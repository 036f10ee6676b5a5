"""Stages as Spark's status API describes them: a running driver and the History Server reply alike."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from airflow_spatial_skew.model.tasks import StageRecord, TaskRecord

Json = Mapping[str, Any]

# Sedona's own counters, which say more than the shuffle's record counts.
SEDONA_ROWS_IN = ("sedona.spatialjoin.buildCount", "sedona.spatialjoin.streamCount")
SEDONA_CANDIDATES = "sedona.spatialjoin.candidateCount"
SEDONA_ROWS_OUT = "sedona.spatialjoin.resultCount"


def one_attempt_each(attempts: Iterable[TaskRecord]) -> list[TaskRecord]:
    """For each partition its first success, or its longest attempt if it never had one."""
    chosen: dict[int, TaskRecord] = {}
    for attempt in attempts:
        held = chosen.get(attempt.partition)
        if held is None or (not held.finished and (attempt.finished or attempt.seconds > held.seconds)):
            chosen[attempt.partition] = attempt
    return [chosen[partition] for partition in sorted(chosen)]


def read_stage(attempts: list[Json]) -> StageRecord:
    """One stage from the replies for all its attempts, each with its `tasks`."""
    attempts = sorted(attempts, key=lambda attempt: attempt["attemptId"])
    tasks = [task for attempt in attempts for task in (attempt.get("tasks") or {}).values()]
    tasks.sort(key=lambda task: task["taskId"])
    return StageRecord(
        stage_id=attempts[0]["stageId"],
        name=attempts[0]["name"],
        is_join=any(SEDONA_CANDIDATES in _counters(task) for task in tasks),
        finished=any(attempt["status"] == "COMPLETE" for attempt in attempts),
        seconds=sum(_elapsed(attempt) for attempt in attempts),
        tasks=one_attempt_each(map(_read_task, tasks)),
    )


def _elapsed(attempt: Json) -> float:
    start, end = attempt.get("submissionTime"), attempt.get("completionTime")
    return (_moment(end) - _moment(start)).total_seconds() if start and end else 0


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.removesuffix("GMT"))


def _counters(task: Json) -> dict[str, int]:
    updates = task.get("accumulatorUpdates") or []
    return {item["name"]: int(item.get("update") or 0) for item in updates if item["name"].startswith("sedona.")}


def _read_task(task: Json) -> TaskRecord:
    metrics, counters = task.get("taskMetrics") or {}, _counters(task)
    scanned, written = metrics.get("inputMetrics", {}), metrics.get("outputMetrics", {})
    fetched, sent = metrics.get("shuffleReadMetrics", {}), metrics.get("shuffleWriteMetrics", {})
    finished = task["status"] == "SUCCESS"
    rows_in = scanned.get("recordsRead", 0) + fetched.get("recordsRead", 0)
    return TaskRecord(
        partition=task["partitionId"] if task.get("partitionId", -1) >= 0 else task["index"],
        seconds=(metrics.get("executorRunTime", 0) if finished else task.get("duration") or 0) / 1000,
        finished=finished,
        executor=task["executorId"],
        rows_in=sum(counters.get(name, 0) for name in SEDONA_ROWS_IN) or rows_in,
        rows_out=counters.get(SEDONA_ROWS_OUT, written.get("recordsWritten", 0) + sent.get("recordsWritten", 0)),
        bytes_in=scanned.get("bytesRead", 0) + fetched.get("localBytesRead", 0) + fetched.get("remoteBytesRead", 0),
        shuffle_bytes=sent.get("bytesWritten", 0),
        spill_bytes=metrics.get("diskBytesSpilled", 0),
        candidates=counters.get(SEDONA_CANDIDATES, 0),
    )
