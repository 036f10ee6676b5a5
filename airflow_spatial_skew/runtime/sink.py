"""Writing a job's rows to its output in one commit, from its own tasks or through Spark's Iceberg writer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from airflow_spatial_skew.receipt import Receipt
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.settings import AUDIT_SETTINGS
from airflow_spatial_skew.tables.direct_output import DirectOutput
from airflow_spatial_skew.tables.notes import save_note
from airflow_spatial_skew.tables.output import Audit, Output
from airflow_spatial_skew.tables.parquet_writer import FileWriter, WrittenFile
from airflow_spatial_skew.tables.small_files import FEW_FILES, Files, Spread, merged

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

Produce = Callable[[Callable[[Iterator[pa.Table]], Iterable[Any]]], "RDD[Any]"]
"""Runs the given function on the output's rows, in the tasks that have them."""
Note = Callable[[], str]
"""Asked for once the rows are written. Its text survives a driver that dies just after the commit."""


def write(job: Job, output: Output, produce: Produce, note: Note | None = None, is_small: bool = False) -> Receipt:
    """Our own small files are merged once written. For Spark's writer, rows are gathered first if `is_small`."""
    from airflow_spatial_skew.spark.shuffle import Pass, as_rdd

    if job.needs_spark_writer(output):
        from airflow_spatial_skew.spark.frames import spark_schema, to_frame

        rows = produce(iter)
        frame = to_frame(job.spark, rows, spark_schema(output.schema))
        is_scattered = is_small and rows.getNumPartitions() > FEW_FILES
        return write_frame(job, output, frame.hint("rebalance") if is_scattered else frame, note)

    def spread(work: Callable[[Files], Iterator[WrittenFile]], groups: Sequence[Files]) -> list[WrittenFile]:
        return as_rdd(job.context, Pass(list(groups), lambda _, given: work(*given))).collect()

    return write_files(output, lambda writer: produce(writer.write).collect(), note, spread)


def write_files(
    output: Output,
    run: Callable[[FileWriter], list[WrittenFile]],
    note: Note | None = None,
    spread: Spread | None = None,
) -> Receipt:
    target = DirectOutput(output)
    try:
        written = run(target.writer)
        if note:
            save_note(target.metadata, target.io, output.identity.run_id, note())
        if spread:
            written = merged(target.writer, written, spread)
    except BaseException:
        target.abandon()
        raise
    return target.commit(written)


def write_frame(job: Job, output: Output, frame: "DataFrame", note: Note | None = None) -> Receipt:
    from airflow_spatial_skew.tables.spark_output import SparkOutput

    # The cluster's own defaults show only in its session.
    audit = Audit(*(job.spark.conf.get(key, None) for key in AUDIT_SETTINGS))
    target = SparkOutput(job.spark, replace(output, audit=audit))
    written = target.write(frame)
    if note and output.existing is not None:
        save_note(output.existing.metadata, output.existing.io, output.identity.run_id, note())
    return target.commit(written)
