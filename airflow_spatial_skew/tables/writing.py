"""From a table's metadata to a `FileWriter`, and from written files back to Iceberg's metadata."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow.fs import FileSelector
from pyiceberg.io import FileIO
from pyiceberg.io import pyarrow as iceberg_arrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionSpec, partition_record_value
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.table import Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Record

from airflow_spatial_skew.tables.arrow import whole
from airflow_spatial_skew.tables.files import FileWriter, Partition, WrittenFile
from airflow_spatial_skew.tables.scan import arrow_schema, locate, why_spark_must_access

TARGET_FILE_BYTES = 512 << 20


def why_spark_must_write(table: Table) -> str | None:
    if table.format_version > 2:
        return f"it has format version {table.format_version}"
    if table.properties.get("write.format.default", "parquet").lower() != "parquet":
        return "it is not a Parquet table"
    if table.properties.get("write.wap.enabled") == "true" or "write.location-provider.impl" in table.properties:
        return "it has its own rules for writers"
    return why_spark_must_access(table)


def file_writer(metadata: TableMetadata, io: FileIO, prefix: str) -> FileWriter:
    schema, spec = metadata.schema(), metadata.spec()
    location = load_location_provider(metadata.location, metadata.properties).data_path
    filesystem, folder = locate(io, location)
    return FileWriter(
        filesystem=filesystem,
        folder=folder,
        location=location,
        prefix=prefix,
        schema=arrow_schema(schema),
        stored_schema=iceberg_arrow.schema_to_pyarrow(sanitize_column_names(schema)),
        options=iceberg_arrow._get_parquet_writer_kwargs(metadata.properties),
        target_bytes=int(metadata.properties.get("write.target-file-size-bytes", TARGET_FILE_BYTES)),
        partitioner=None if spec.is_unpartitioned() else _Partitioner(schema, spec),
    )


@dataclass(frozen=True)
class _Partitioner:
    schema: Schema
    spec: PartitionSpec

    def __call__(self, table: pa.Table) -> Iterator[tuple[Partition, str, pa.Table]]:
        keys: dict[str, pa.Array] = {}
        for part in self.spec.fields:
            source = self.schema.find_field(part.source_id)
            column = iceberg_arrow._get_field_from_arrow_table(table, str(self.schema.find_column_name(part.source_id)))
            keys[f"key{len(keys)}"] = part.transform.pyarrow_transform(source.field_type)(column)
        groups = pa.table(keys | {"row": np.arange(table.num_rows)}).group_by(list(keys), use_threads=False)
        found = groups.aggregate([("row", "list")])
        members = whole(found["row_list"])
        grouped, bounds = table if len(found) == 1 else table.take(members.values), members.offsets.to_pylist()
        for values, (start, stop) in zip(found.select(list(keys)).to_pylist(), pairwise(bounds), strict=True):
            parts = zip(self.spec.fields, keys, strict=True)
            partition = tuple(partition_record_value(part, values[name], self.schema) for part, name in parts)
            folder = self.spec.partition_to_path(Record(*partition), self.schema)
            yield partition, f"{folder}/", grouped[start:stop]


def data_files(metadata: TableMetadata, written: Iterable[WrittenFile]) -> list[DataFile]:
    schema = sanitize_column_names(metadata.schema())
    plan = iceberg_arrow.compute_statistics_plan(schema, metadata.properties)
    paths = iceberg_arrow.parquet_path_to_id_mapping(schema)
    return [
        DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=file.location,
            file_format=FileFormat.PARQUET,
            partition=Record(*file.partition),
            file_size_in_bytes=file.size,
            spec_id=metadata.default_spec_id,
            **iceberg_arrow.data_file_statistics_from_parquet_metadata(file.footer, plan, paths).to_serialized_dict(),
        )
        for file in written
    ]


def discard(writer: FileWriter, keep: Iterable[str] = ()) -> None:
    """Delete the writer's files, but for the locations in `keep`. Its prefix must be its own."""
    kept = {location.rpartition("/")[2] for location in keep}
    # What cannot be deleted now is an orphan for Iceberg's own maintenance, and no reason to fail a run.
    with suppress(OSError):
        for file in writer.filesystem.get_file_info(FileSelector(writer.folder, allow_not_found=True, recursive=True)):
            if file.base_name.startswith(writer.prefix) and file.base_name not in kept:
                writer.filesystem.delete_file(file.path)
