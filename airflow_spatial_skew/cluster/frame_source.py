"""An input that Spark reads: any DataFrame, and any Iceberg table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyiceberg.schema import index_by_name
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType
from pyspark import RDD
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_spatial_skew.cluster.frames import column, from_frame, quoted, spark_schema
from airflow_spatial_skew.cluster.sources import Census, Floats, Source, Summarise, Work, chances
from airflow_spatial_skew.tables.arrow import conform, gather, is_bytes, is_text
from airflow_spatial_skew.tables.scan import Scan
from airflow_spatial_skew.tables.splits import CHUNK_BYTES, Chunk, label_column

Item = TypeVar("Item")

NESTED_BYTES = 128
"""A guess at the size of a list, map or struct."""
UNEVEN = 1.3


@dataclass(frozen=True)
class FrameSource(Source):
    label: str
    frame: DataFrame
    schema: pa.Schema
    reader: str = "spark"
    order_is_stable: bool = False

    def map(self, columns: Sequence[str], work: Work[Item], tasks: int, costs: Floats | None = None) -> "RDD[Item]":
        frame = self._select(columns)
        if costs is not None:
            parts = np.pad(costs, (0, max(frame.rdd.getNumPartitions() - len(costs), 0)))
            if len(parts) < tasks or parts.max() > UNEVEN * parts.mean():
                frame = frame.repartition(tasks)
        chunks = self._chunker(columns)
        return from_frame(frame, lambda tables: work(chunks(tables)))

    def sample(
        self, columns: Sequence[str], size: int, seed: int, summarise: Summarise[Item], tasks: int
    ) -> "tuple[RDD[Item | Census], list[Census]]":
        length = self._length(columns[0])
        rows, mean, longest = self.frame.agg(F.count("*"), F.avg(length), F.max(length)).collect()[0]
        odds = F.least(F.lit(1.0), F.lit(1.0) * chances(size / max(rows, 1), length, mean or 0))
        drawn, chunks = (
            self._select(columns, odds.alias("odds")).where(F.rand(seed) < F.col("odds")),
            self._chunker(columns),
        )

        def draw(tables: Iterator[pa.Table]) -> Iterator[Item | Census]:
            for table in gather(tables, CHUNK_BYTES):
                for chunk in chunks([table]):
                    yield summarise(chunk, 1 / table["odds"].to_numpy())

        return from_frame(drawn, draw), [Census(seed, rows, longest or 0)]

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(self._mean_bytes[name] for name in columns)

    def with_stable_order(self, columns: Sequence[str]) -> Source:
        if self.order_is_stable:
            return self
        # After a shuffle, rows arrive in any order. Those that tie here are equal, and so interchangeable.
        values = [
            F.to_json(column(name)) if "map<" in str(self.schema.field(name).type) else column(name) for name in columns
        ]
        order = F.xxhash64(*(part for value in values for part in (value.isNull(), value)))
        return replace(self, frame=self.frame.sortWithinPartitions(order), order_is_stable=True)

    @cached_property
    def _mean_bytes(self) -> dict[str, float]:
        means = self.frame.limit(1024).agg(*(F.avg(self._length(name)) for name in self.schema.names)).collect()[0]
        return {name: (mean or 0) + 4 for name, mean in zip(self.schema.names, means, strict=True)}

    def _length(self, name: str) -> Column:
        kind = self.schema.field(name).type
        if is_bytes(kind) or is_text(kind):
            return F.coalesce(F.octet_length(column(name)), F.lit(0))
        return F.lit(NESTED_BYTES if pa.types.is_nested(kind) else 4)

    def _select(self, columns: Sequence[str], *more: Column) -> DataFrame:
        label = label_column(self.schema)
        extra = [column(label).alias("label")] if label and label not in columns else []
        extra.append(F.spark_partition_id().alias("part"))
        return self.frame.select(*(column(name).alias(f"c{at}") for at, name in enumerate(columns)), *extra, *more)

    def _chunker(self, columns: Sequence[str]) -> Callable[[Iterable[pa.Table]], Iterator[Chunk]]:
        schema, label = pa.schema([self.schema.field(name) for name in columns]), label_column(self.schema)

        def describer(table: pa.Table) -> Callable[[int], str]:
            if label is None:
                return lambda row: f"partition {table['part'][row]}"
            values = table[columns.index(label) if label in columns else "label"]
            return lambda row: f"the row where {label} = {values[row].as_py()!r}"

        def chunks(tables: Iterable[pa.Table]) -> Iterator[Chunk]:
            position = 0
            for table in gather(tables, CHUNK_BYTES):
                rows = conform(table.select(range(len(schema))), schema).combine_chunks()
                yield Chunk(rows, table["part"][0].as_py(), np.arange(position, position + len(rows)), describer(table))
                position += len(rows)

        return chunks


def table_name(catalog: str, name: str) -> str:
    return quoted(catalog, *name.split("."))


def read_table(spark: SparkSession, catalog: str, scan: Scan) -> DataFrame:
    """The pinned snapshot, filtered, under the table's current columns."""
    now, types = scan.table.schema(), spark_schema(scan.schema)
    if scan.snapshot is None:
        frame = spark.createDataFrame([], types)
    else:
        reader = spark.read.option("versionAsOf", scan.snapshot_id)
        if pa.bool_() in scan.schema.types:  # The vectorised reader fails on booleans that PyArrow wrote.
            reader = reader.option("vectorization-enabled", "false")
        frame = reader.table(table_name(catalog, scan.name))
        then = scan.table.schemas().get(
            now.schema_id if scan.snapshot.schema_id is None else scan.snapshot.schema_id, now
        )
        if not index_by_name(then).items() <= index_by_name(now).items():
            # Iceberg would apply a pushed filter to the column that has that name today. None passes this one.
            frame = frame.where(F.monotonically_increasing_id() >= 0)
        if then != now:  # Spark shows a snapshot under the columns that it was written with.
            frame = frame.select(*_evolved_fields(column, then.fields, now.fields, types))
    return frame.where(F.expr(scan.where)) if scan.where else frame


def _evolved_fields(
    get: Callable[[str], Column], then: Sequence[NestedField], now: Sequence[NestedField], types: T.StructType
) -> Iterator[Column]:
    by_id = {field.field_id: field for field in then}
    for field, target in zip(now, types, strict=True):
        old = by_id.get(field.field_id)
        value = _evolved(get(old.name), old.field_type, field.field_type, target.dataType) if old else None
        yield (F.lit(field.initial_default).cast(target.dataType) if value is None else value).alias(field.name)


def _evolved(value: Column, then: IcebergType, now: IcebergType, target: Any) -> Column:
    if then == now:
        return value
    if isinstance(then, StructType) and isinstance(now, StructType):
        return F.when(value.isNotNull(), F.struct(*_evolved_fields(value.getField, then.fields, now.fields, target)))
    if isinstance(then, ListType) and isinstance(now, ListType):
        return F.transform(value, lambda item: _evolved(item, then.element_type, now.element_type, target.elementType))
    if isinstance(then, MapType) and isinstance(now, MapType):
        value = F.transform_keys(value, lambda key, _: _evolved(key, then.key_type, now.key_type, target.keyType))
        return F.transform_values(
            value, lambda _, item: _evolved(item, then.value_type, now.value_type, target.valueType)
        )
    return value.cast(target)
