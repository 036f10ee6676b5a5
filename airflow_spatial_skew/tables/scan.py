"""A table pinned to a snapshot, and the gate that lets tasks read its files themselves."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import pyarrow as pa
from pyarrow.fs import FileSystem
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFileIO, schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat, ManifestContent
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.transforms import IdentityTransform

from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.store.catalog import Lake
from airflow_spatial_skew.tables.splits import Split, SplitReader

NO_SNAPSHOT = "none"
"""Pins a table that has never been written to."""
CRS_PROPERTY = "spatial-skew.crs."
"""Followed by a column's name: that column holds geometry, in this CRS (blank if unknown)."""


def arrow_schema(schema: Schema) -> pa.Schema:
    """Without field ids, which would point at the wrong columns in any other table."""
    fields = schema_to_pyarrow(schema, include_field_ids=False)
    return pa.schema([pa.field(field.name, field.type) for field in fields])


def locate(io: FileIO, location: str) -> tuple[FileSystem, str]:
    files = io if isinstance(io, PyArrowFileIO) else PyArrowFileIO(io.properties)
    scheme, host, path = files.parse_location(location, io.properties)
    return files.fs_by_scheme(scheme, host), path


def why_spark_must_access(table: Table) -> str | None:
    """What keeps tasks from using this table's storage themselves, for reads and writes alike."""
    if not isinstance(table.io, PyArrowFileIO):
        return "its storage needs another FileIO"
    if any(word in key for key in table.config for word in ("token", "secret", "signer", "signing")):
        return "the catalog vends short-lived credentials"
    if any(key.startswith("encryption.") for key in table.properties):
        return "it is encrypted"
    return None


@dataclass(frozen=True)
class Scan:
    name: str
    table: Table
    snapshot: Snapshot | None
    where: str | None = None

    @classmethod
    def pin(cls, lake: Lake, name: str, snapshot_id: str | None = None, where: str | None = None) -> "Scan":
        table = lake.table(name)
        snapshot = table.current_snapshot() if snapshot_id is None else None
        if snapshot_id not in (None, NO_SNAPSHOT):
            snapshot = next((known for known in table.snapshots() if str(known.snapshot_id) == snapshot_id), None)
            if snapshot is None:
                raise BadInput(f"{name} has no snapshot {snapshot_id}: it may have expired. Read a newer one.")
        scan = cls(name, table, snapshot, where)
        if where:
            from airflow_spatial_skew.tables.sql import check_columns

            check_columns(where, {"": (name, scan.schema.names)})
        return scan

    @property
    def snapshot_id(self) -> str:
        return str(self.snapshot.snapshot_id) if self.snapshot else NO_SNAPSHOT

    @cached_property
    def schema(self) -> pa.Schema:
        """The table's current columns, whichever snapshot is read."""
        return arrow_schema(self.table.schema())

    @property
    def declared_crs(self) -> dict[str, str]:
        properties = self.table.properties
        return {
            name: properties[CRS_PROPERTY + name] for name in self.schema.names if CRS_PROPERTY + name in properties
        }

    def total(self, figure: str) -> int:
        """A figure from the snapshot's summary, such as `records` or `files-size`. The filter is not applied."""
        return int(self.snapshot.summary[f"total-{figure}"] or 0) if self.snapshot and self.snapshot.summary else 0

    @cached_property
    def direct(self) -> "tuple[SplitReader, list[Split]] | str":
        """The reader and its splits where that provably gives Spark's rows; otherwise the reason why not."""
        if reason := why_spark_must_access(self.table) or self._why_files_differ():
            return reason
        schema, specs = self.table.schema(), self.table.specs().values()
        where, where_columns, pruning = None, [], None
        if self.where:
            from airflow_spatial_skew.tables import sql

            translated = sql.translate(self.where, sql.scope_of(self.schema))
            if translated is None:
                return "its filter needs Spark"
            where, pruning = translated
            where_columns = sql.mentioned(self.where, self.schema.names)
        files = []
        if self.snapshot:
            # The filter names current columns, so plan as if this snapshot were the current one.
            metadata = self.table.metadata.model_copy(update={"current_snapshot_id": self.snapshot.snapshot_id})
            pinned = Table(self.table.name(), metadata, self.table.metadata_location, self.table.io, self.table.catalog)
            files = [task.file for task in pinned.scan(pruning or AlwaysTrue()).plan_files()]
        if any(file.file_format != FileFormat.PARQUET for file in files):
            return "it has ORC or Avro files"
        in_every_spec = set.intersection(
            *(
                {part.source_id for part in spec.fields if isinstance(part.transform, IdentityTransform)}
                for spec in specs
            )
        )
        reader = SplitReader(
            schema=self.schema,
            field_ids={field.name: field.field_id for field in schema.fields},
            partition_columns=frozenset(field.name for field in schema.fields if field.field_id in in_every_spec),
            where=where,
            where_columns=where_columns,
        )
        return reader, self.splits_of(files)

    def _why_files_differ(self) -> str | None:
        manifests = self.snapshot.manifests(self.table.io) if self.snapshot else []
        deletes = [manifest for manifest in manifests if manifest.content == ManifestContent.DELETES]
        if any(manifest.has_added_files() or manifest.has_existing_files() for manifest in deletes):
            return "it has delete files"
        if self.table.name_mapping() is not None:
            return "it has imported files"
        schema = self.table.schema()
        if any(field.initial_default is not None for field in schema.fields):
            return "a column has a default value"
        stored = [field for old in self.table.metadata.schemas for field in sanitize_column_names(old).fields]
        nested = {field.field_id: field.field_type for field in schema.fields if not field.field_type.is_primitive}
        if any(nested.get(field.field_id, field.field_type) != field.field_type for field in stored):
            return "a nested column has changed"
        return None

    def splits_of(self, files: list[DataFile]) -> list[Split]:
        splits: list[Split] = []
        for file in sorted(files, key=lambda file: file.file_path):
            filesystem, path = locate(self.table.io, file.file_path)
            size = file.file_size_in_bytes
            sizes = [end - start for start, end in pairwise([*(file.split_offsets or [0]), size])]
            for group, group_size in enumerate(sizes):
                rows = -(-file.record_count * group_size // sum(sizes))
                splits.append(Split(len(splits), filesystem, path, group, len(sizes), rows, group_size))
        return splits
