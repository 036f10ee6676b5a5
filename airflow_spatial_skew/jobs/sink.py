"""Writing a job's rows to its output in one commit, from its own tasks or through Spark's Iceberg writer."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyiceberg.table.snapshots import Snapshot

from airflow_spatial_skew.cluster.settings import Jar
from airflow_spatial_skew.jobs.context import Job
from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.tables.files import WrittenFile
from airflow_spatial_skew.tables.output import Output
from airflow_spatial_skew.tables.scan import Scan, arrow_schema

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

Produce = Callable[[Callable[[Iterator[pa.Table]], Iterable[Any]]], "RDD[Any]"]
"""Runs the given function on the output's rows, in the tasks that have them."""


def needs_spark_writer(job: Job, output: Output) -> bool:
    return not job.direct or output.why_spark_must_write() is not None


def jars_for(job: Job, output: Output, scans: Iterable[Scan]) -> frozenset[Jar]:
    needed = needs_spark_writer(job, output) or any(map(job.why_spark_must_read, scans))
    return frozenset(["iceberg"] if needed else [])


def write(job: Job, output: Output, produce: Produce, note: Callable[[], str] | None = None) -> Snapshot:
    """`note` is asked for once the rows are written, and survives a driver that dies just after the commit."""
    if needs_spark_writer(job, output):
        from airflow_spatial_skew.cluster.frames import spark_schema, to_frame

        return write_frame(job, output, to_frame(job.spark, produce(iter), spark_schema(output.schema)))
    return write_files(output, lambda writer: produce(writer).collect(), note)


def write_files(
    output: Output,
    run: Callable[[Callable[[Iterator[pa.Table]], Iterable[WrittenFile]]], list[WrittenFile]],
    note: Callable[[], str] | None = None,
) -> Snapshot:
    staged = output.stage()
    try:
        written = run(staged.writer.write)
        if note:
            staged.save_note(note())
    except BaseException:
        staged.abandon()
        raise
    return staged.commit(written)


def write_frame(job: Job, output: Output, frame: "DataFrame") -> Snapshot:
    from pyspark.sql import functions as F

    from airflow_spatial_skew.cluster.frames import column, spark_schema
    from airflow_spatial_skew.cluster.iceberg_frames import table_name

    table = job.lake.find(output.name)
    if snapshot := output.committed(table):
        return snapshot
    if table is not None and output.earlier_append(table):
        raise BadInput(f"This task appended to {output.name} before it was cleared. Use mode='overwrite'.")
    if output.overwrite_where:
        inside = F.when(F.expr(output.overwrite_where), True)
        frame = frame.where(inside.otherwise(F.raise_error(f"{BadInput.__module__}.BadInput: {output.outside_error}")))
    if table is not None and not output.replaces:
        given = {name.lower() for name in frame.columns}
        stored = spark_schema(arrow_schema(table.schema()))
        values = [column(f.name) if f.name.lower() in given else F.lit(None).cast(f.dataType) for f in stored]
        frame = frame.select(*(value.alias(field.name) for value, field in zip(values, stored, strict=True)))
    job.lake.ensure_namespace_of(output.name)
    writer = frame.writeTo(table_name(job.lake.spec.name, output.name))
    writer = writer.options(**{f"snapshot-property.{key}": value for key, value in output.stamp.items()})
    same_columns = table is not None and arrow_schema(table.schema()) == output.schema
    if table is None or (output.replaces and not same_columns):
        for key, value in output.properties.items():
            writer = writer.tableProperty(key, value)
        writer.create() if table is None else writer.replace()
    elif output.mode == "append":
        writer.append()
    else:
        try:
            writer.overwrite(F.expr(output.overwrite_where or "true"))
        except Exception as error:
            if "some, but not all, rows match" not in str(error):
                raise
            raise BadInput(
                f"A file of {output.name} has rows both inside and outside overwrite_where, and Spark's writer "
                "replaces only whole files. Nothing was committed. Partition the table by that filter's columns."
            ) from None
    table = job.lake.table(output.name)
    first, *repeats = output.commits(table)
    for repeat in repeats if output.mode == "append" else ():
        _take_back(job, output, repeat)
    return first


def _take_back(job: Job, output: Output, snapshot: Snapshot) -> None:
    """Spark's writer cannot commit on a condition, so two live drivers of one run can both append."""
    from airflow_spatial_skew.cluster.iceberg_frames import table_name

    jvm: Any = job.context._jvm
    name = table_name(job.lake.spec.name, output.name)
    table = jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(job.spark._jsparkSession, name)
    deletion, files = table.newDelete(), table.snapshot(snapshot.snapshot_id).addedDataFiles(table.io()).iterator()
    while files.hasNext():
        # Never by its path: Py4J would choose an inner method of that name, which erases the file.
        deletion.deleteFile(files.next())
    deletion.commit()


def added_rows(snapshot: Snapshot) -> int:
    return int(snapshot.summary["added-records"] or 0) if snapshot.summary else 0
