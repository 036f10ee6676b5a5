"""Arrow tables into and out of Spark's DataFrames."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from airflow_spatial_skew.tables.arrow import conform, from_bytes, gather, row_bytes, runs_within, to_bytes

T = TypeVar("T")

BATCH_BYTES = 8 << 20


def quoted(*parts: str) -> str:
    return ".".join(f"`{part.replace('`', '``')}`" for part in parts)


def column(name: str) -> Column:
    return F.col(quoted(name))


def spark_schema(schema: pa.Schema) -> StructType:
    fields = [field.with_type(pa.string()) if field.type == pa.uuid() else field for field in schema]
    return from_arrow_schema(pa.schema(fields), prefer_timestamp_ntz=True)


def from_frame(frame: DataFrame, work: Callable[[Iterator[pa.Table]], Iterable[T]]) -> "RDD[T]":
    """Run `work` on each partition, in the task that computes it."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for item in work(pa.Table.from_batches([batch]) for batch in batches):
            yield pa.record_batch([pa.array([pickle.dumps(item)], pa.binary())], ["item"])

    def load(row: Any) -> T:
        item: T = pickle.loads(row[0])
        return item

    return frame.mapInArrow(run, "item binary").rdd.map(load)


def to_frame(spark: SparkSession, tables: "RDD[pa.Table]", schema: StructType) -> DataFrame:
    """The tables' columns must be in the schema's order."""
    wanted = to_arrow_schema(schema)

    def pack(partition: Iterable[pa.Table]) -> Iterator[tuple[bytes]]:
        return ((to_bytes(table),) for table in gather(partition, BATCH_BYTES))

    def unpack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for table in (from_bytes(value.as_buffer()) for value in batch[0]):
                for run in runs_within(row_bytes(table), BATCH_BYTES):
                    yield from conform(table[run], wanted).to_batches()

    return spark.createDataFrame(tables.mapPartitions(pack), "item binary", verifySchema=False).mapInArrow(
        unpack, schema
    )
