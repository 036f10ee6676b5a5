"""Arrow tables into and out of Spark's DataFrames."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import RDD
from pyspark.serializers import CPickleSerializer
from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from airflow_spatial_skew.cluster.worker import stop_rereading_spark_archives
from airflow_spatial_skew.tables.arrow import conform, from_bytes, gather, row_bytes, runs_within, to_bytes

T = TypeVar("T")

BATCH_BYTES = 8 << 20


def quoted(*parts: str) -> str:
    return ".".join(f"`{part.replace('`', '``')}`" for part in parts)


def column(name: str) -> Column:
    return F.col(quoted(name))


def spark_schema(schema: pa.Schema) -> StructType:
    return from_arrow_schema(pa.schema((field.name, _plain(field.type)) for field in schema), prefer_timestamp_ntz=True)


def _plain(kind: pa.DataType) -> pa.DataType:
    """The nearest type that every supported Spark knows."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.list_(_plain(kind.value_type))
    return pa.string() if kind == pa.uuid() else pa.binary() if pa.types.is_fixed_size_binary(kind) else kind


def count_and_drop(frame: DataFrame) -> int:
    """Unlike `count`, this computes every column."""
    seen = Observation()
    frame.observe(seen, F.count(F.lit(1)).alias("rows")).write.format("noop").mode("overwrite").save()
    return int(seen.get["rows"])


def is_plain_scan(frame: DataFrame) -> bool:
    """Whether it only filters and projects Iceberg's or Spark's files, so that a retried task repeats its order."""
    plan = frame._jdf.queryExecution().optimizedPlan()
    if not plan.deterministic():
        return False
    while plan.nodeName() in ("Project", "Filter"):
        plan = plan.child()
    if plan.nodeName() == "DataSourceV2ScanRelation":
        return bool(plan.scan().getClass().getName().startswith("org.apache.iceberg."))
    return bool(
        plan.nodeName() == "LogicalRelation" and plan.relation().getClass().getSimpleName() == "HadoopFsRelation"
    )


def from_frame(frame: DataFrame, work: Callable[[Iterator[pa.Table]], Iterable[T]]) -> "RDD[T]":
    """Run `work` on each partition, in the task that computes it."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        stop_rereading_spark_archives()
        for item in work(pa.Table.from_batches([batch]) for batch in batches):
            yield pa.record_batch([pa.array([pickle.dumps(item)], pa.binary())], ["item"])

    # `.rdd` would pickle each item again, and need another Python process in every task to undo that.
    context, items = frame.sparkSession.sparkContext, frame.mapInArrow(run, "item binary")._jdf
    jvm: Any = context._jvm
    return RDD(getattr(items, "as")(jvm.org.apache.spark.sql.Encoders.BINARY()).javaRDD(), context, CPickleSerializer())


def to_frame(spark: SparkSession, tables: "RDD[pa.Table]", schema: StructType) -> DataFrame:
    """The tables' columns must be in the schema's order."""
    wanted = to_arrow_schema(schema)

    def pack(partition: Iterable[pa.Table]) -> Iterator[tuple[bytes]]:
        return ((to_bytes(table),) for table in gather(partition, BATCH_BYTES))

    def unpack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        stop_rereading_spark_archives()
        for batch in batches:
            for table in (from_bytes(value.as_buffer()) for value in batch[0]):
                for run in runs_within(row_bytes(table), BATCH_BYTES):
                    yield from conform(table[run], wanted).to_batches()

    return spark.createDataFrame(tables.mapPartitions(pack), "item binary", verifySchema=False).mapInArrow(
        unpack, schema
    )
