"""Arrow tables into and out of Spark's DataFrames."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from airflow_spatial_skew.arrow import conform, gather, row_bytes, runs_within
from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.spark.internals import arrow_batches, frame_of_arrow
from airflow_spatial_skew.spark.settings import quoted
from airflow_spatial_skew.spark.shuffle import Pass

T = TypeVar("T")

BATCH_BYTES = 8 << 20
MAX_BATCH_ROWS = 4096
"""As many as Spark's Parquet reader holds, whatever their size."""


def column(name: str) -> Column:
    return F.col(quoted(name))


def refusal(message: str) -> Column:
    """A value that fails its task. `plain_errors` turns the failure back into our own error."""
    return F.raise_error(f"{BadInput.__module__}.BadInput: {message}")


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


def from_frame(frame: DataFrame, work: Callable[[int, Iterator[pa.Table]], Iterable[T]], widest: float) -> Pass[T]:
    """Run `work` on each partition and its number, in the task that computes it. `widest` is a row's most bytes."""
    schema, rows_at_once = (
        to_arrow_schema(frame.schema),
        max(min(int(4 * BATCH_BYTES / max(widest, 1)), MAX_BATCH_ROWS), 1),
    )

    def run(number: int, batches: Iterator[bytes]) -> Iterable[T]:
        return work(number, (pa.Table.from_batches([pa.ipc.read_record_batch(each, schema)]) for each in batches))

    return Pass(arrow_batches(frame, rows_at_once), run)


def to_frame(
    spark: SparkSession,
    tables: "RDD[pa.Table]",
    schema: StructType,
    watch: Callable[["RDD[bytes]"], None] | None = None,
) -> DataFrame:
    """The tables' columns must be in the schema's order. `watch` gets the RDD that the DataFrame holds."""
    wanted = to_arrow_schema(schema)

    def batches(partition: Iterable[pa.Table]) -> Iterator[bytes]:
        for table in gather(partition, BATCH_BYTES):
            for rows in runs_within(row_bytes(table), BATCH_BYTES):
                for batch in conform(table[rows], wanted).combine_chunks().to_batches():
                    yield batch.serialize().to_pybytes()

    frame = frame_of_arrow(spark, rows := tables.mapPartitions(batches), schema.json())
    if watch:
        watch(rows)
    return frame
