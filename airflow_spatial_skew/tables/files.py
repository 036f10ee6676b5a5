"""How a task writes an Iceberg table's Parquet files itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow.fs import FileSystem, LocalFileSystem

from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.tables.arrow import conform, gather, whole

ROW_GROUP_BYTES = 32 << 20
MAX_OPEN_FILES = 64

Partition = tuple[Any, ...]
Partitioner = Callable[[pa.Table], Iterable[tuple[Partition, str, pa.Table]]]
"""Gives each partition's values, its folder and its rows."""


class WrittenFile(NamedTuple):
    location: str
    partition: Partition
    size: int
    footer: pq.FileMetaData


@dataclass(frozen=True)
class FileWriter:
    """Every call writes files under new names, so those of a failed attempt never become table data."""

    filesystem: FileSystem
    folder: str
    location: str
    """The same folder, as the table's metadata names it."""
    prefix: str
    schema: pa.Schema
    """The table's columns, under their own names."""
    stored_schema: pa.Schema
    """The same, with field ids, and names that Parquet allows."""
    options: Mapping[str, Any]
    target_bytes: int
    partitioner: Partitioner | None = None
    allowed: tuple[pc.Expression, str] | None = None
    """A test that every row must pass, and the error if one does not."""

    def write(self, tables: Iterable[pa.Table]) -> Iterator[WrittenFile]:
        """Columns are matched by name, and missing ones are null."""
        opened: dict[Partition, _OpenFile] = {}
        for table in gather(tables, ROW_GROUP_BYTES):
            table = self.checked(table)
            for partition, folder, rows in self.partitioner(table) if self.partitioner else [((), "", table)]:
                stored = self._stored(rows)
                if partition in opened and opened[partition].writer.schema != stored.schema:
                    yield opened.pop(partition).close()
                if partition not in opened:
                    if len(opened) >= MAX_OPEN_FILES:
                        yield opened.pop(next(iter(opened))).close()
                    opened[partition] = _OpenFile(self, partition, folder, stored)
                opened[partition].writer.write_table(stored)
                if opened[partition].stream.tell() >= self.target_bytes:
                    yield opened.pop(partition).close()
        for file in opened.values():
            yield file.close()

    def checked(self, table: pa.Table) -> pa.Table:
        given = {name.lower(): name for name in table.column_names} | {name: name for name in table.column_names}
        names = [given.get(name) or given.get(name.lower()) for name in self.schema.names]
        columns = [table[name] if name else pa.nulls(table.num_rows) for name in names]
        table = pa.Table.from_arrays(columns, self.schema.names)
        table = conform(table, _keeping_dictionaries(self.schema, table))
        for field, column, name in zip(self.stored_schema, table.columns, self.schema.names, strict=True):
            if column.null_count and not field.nullable:
                raise BadInput(f"The output's column {name!r} is required, and a row has no value. Make it optional.")
        if self.allowed and table.filter(self.allowed[0]).num_rows < table.num_rows:
            raise BadInput(self.allowed[1])
        return table

    def _stored(self, table: pa.Table) -> pa.Table:
        # A cast would match nested fields by name, and so lose those that Parquet needs renamed.
        columns = [
            whole(column).view(kind) if pa.types.is_nested(kind) else column
            for column, kind in zip(table.columns, self.stored_schema.types, strict=True)
        ]
        table = conform(pa.table(columns, table.column_names), _keeping_dictionaries(self.stored_schema, table))
        # Parquet keeps a dictionary only while it stays the same within a row group.
        has_dictionary = any(pa.types.is_dictionary(kind) for kind in table.schema.types)
        return table.unify_dictionaries().combine_chunks() if has_dictionary else table


def _keeping_dictionaries(schema: pa.Schema, table: pa.Table) -> pa.Schema:
    return pa.schema(
        field.with_type(kind) if pa.types.is_dictionary(kind) else field
        for field, kind in zip(schema, table.schema.types, strict=True)
    )


class _OpenFile:
    def __init__(self, target: FileWriter, partition: Partition, folder: str, first: pa.Table) -> None:
        name = f"{folder}{target.prefix}-{uuid4()}.parquet"
        if isinstance(target.filesystem, LocalFileSystem):
            target.filesystem.create_dir(f"{target.folder}/{folder}")
        self.location, self.partition = f"{target.location}/{name}", partition
        self.stream = target.filesystem.open_output_stream(f"{target.folder}/{name}")
        self.footers: list[pq.FileMetaData] = []
        options = dict(target.options) | {"use_dictionary": [field.name for field in _repetitive(first)]}
        if any(pa.types.is_dictionary(kind) for kind in first.schema.types):
            options["dictionary_pagesize_limit"] = 1 << 30
        self.writer = pq.ParquetWriter(
            self.stream,
            first.schema,
            store_schema=False,
            data_page_version="1.0",  # Spark's Iceberg reader fails on the booleans of newer pages.
            store_decimal_as_integer=True,
            metadata_collector=self.footers,
            **options,
        )

    def close(self) -> WrittenFile:
        self.writer.close()
        size = self.stream.tell()
        self.stream.close()
        return WrittenFile(self.location, self.partition, size, self.footers[0])


def _repetitive(table: pa.Table) -> Iterator[pa.Field]:
    """Hashing a column of distinct values into a dictionary takes longer than the rest of the write."""
    head = table.slice(0, 4096)
    for field, column in zip(head.schema, head.columns, strict=True):
        if pa.types.is_dictionary(field.type):
            yield field
        elif not (pa.types.is_nested(field.type) or pa.types.is_null(field.type) or field.type == pa.uuid()):
            yield from [field] if len(column.unique()) <= len(column) / 2 else []
