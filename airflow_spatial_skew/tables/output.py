"""An output table: what may be written to it, and the one commit that does it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING
from uuid import uuid4

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import ResolveError
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import _StrictMetricsEvaluator
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.manifest import DataFile
from pyiceberg.schema import promote
from pyiceberg.table import FileScanTask, Table, Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot, ancestors_of

from airflow_spatial_skew.model.errors import BadInput, SpatialSkewError, find_column
from airflow_spatial_skew.model.join import Mode
from airflow_spatial_skew.store.catalog import Lake
from airflow_spatial_skew.store.commit import NewTable, begin, commit, table_of
from airflow_spatial_skew.store.runs import Runs
from airflow_spatial_skew.tables.files import FileWriter, WrittenFile
from airflow_spatial_skew.tables.scan import CRS_PROPERTY, arrow_schema
from airflow_spatial_skew.tables.writing import data_files, discard, file_writer, why_spark_must_write

if TYPE_CHECKING:
    from airflow_spatial_skew.tables.sql import Filter

RUN_ID, ORIGIN = "spatial-skew.run-id", "spatial-skew.origin"
CREATED_BY = "spatial-skew.created-by"
_EQUALITY_DELETES = "total-equality-deletes"


@dataclass(frozen=True)
class Output:
    lake: Lake
    name: str
    schema: pa.Schema
    kind: str
    """The kind of job that writes it."""
    run_id: str
    origin: str
    """What a run shares with the runs that clearing its task starts."""
    mode: Mode | None = None
    overwrite_where: str | None = None
    crs: Mapping[str, str] = field(default_factory=dict)
    """For the columns that are declared as geometry."""

    @cached_property
    def existing(self) -> Table | None:
        return self.lake.find(self.name)

    @property
    def stamp(self) -> dict[str, str]:
        return {RUN_ID: self.run_id, ORIGIN: self.origin}

    @property
    def replaces(self) -> bool:
        return self.mode in (None, "replace")

    @property
    def properties(self) -> dict[str, str]:
        declared = {CRS_PROPERTY + column: crs for column, crs in self.crs.items()}
        return declared | ({CREATED_BY: self.kind} if self.existing is None else {})

    @cached_property
    def overwritten(self) -> "Filter | None":
        if not self.overwrite_where:
            return None
        from airflow_spatial_skew.tables import sql

        sql.check_columns(self.overwrite_where, {"": ("the output", self.schema.names)})
        schema = arrow_schema(self.existing.schema()) if self.existing is not None else self.schema
        found = sql.translate(self.overwrite_where, sql.scope_of(schema))
        if found is None or found.iceberg is None:
            raise BadInput(
                f"overwrite_where={self.overwrite_where!r} is not a filter that Iceberg can apply to files. "
                "Compare columns with constants of their own type, as in day = '2026-03-01', joined by AND or OR."
            )
        return found

    @property
    def outside_error(self) -> str:
        return (
            f"The result has rows outside overwrite_where={self.overwrite_where!r}, which a rerun would duplicate. "
            f"Nothing was committed to {self.name}. Narrow the inputs' filters, or widen overwrite_where."
        )

    def check(self, inputs: Sequence[Table] = ()) -> None:
        """Refuse all that the metadata shows to be wrong."""
        table = self.existing
        if self.name.rpartition(".")[0] == self.lake.state_namespace:
            raise BadInput(f"{self.lake.state_namespace} holds the provider's own state. Write to another namespace.")
        _ = self.overwritten
        if table is None:
            return
        if any(table.metadata.table_uuid == source.metadata.table_uuid for source in inputs):
            raise BadInput(f"{self.name} is both an input and the output. Write to another table.")
        if self.mode is None and table.properties.get(CREATED_BY) != self.kind:
            raise BadInput(
                f"{self.name} exists and no {self.kind} created it, so it is not replaced unasked. "
                "Give a mode (replace or append), or write to another table."
            )
        if self.replaces:
            self._restructure(table.transaction())
        else:
            self._check_fit(table)
        if self.committed(table) is None:
            self.earlier_append(table)

    def committed(self, table: Table | None) -> Snapshot | None:
        """This run's commit, if an earlier attempt made it."""
        return next(iter(self.commits(table)), None) if table is not None else None

    def commits(self, table: Table) -> list[Snapshot]:
        mine = (known for known in table.snapshots() if known.summary and known.summary[RUN_ID] == self.run_id)
        return sorted(mine, key=lambda known: (known.sequence_number or 0, known.timestamp_ms))

    def why_spark_must_write(self) -> str | None:
        table = self.existing if self.existing is not None else table_of(self._begin())
        snapshot = table.current_snapshot()
        if self.mode != "append" and snapshot and snapshot.summary and int(snapshot.summary[_EQUALITY_DELETES] or 0):
            return "it has equality deletes"
        return why_spark_must_write(table)

    def stage(self) -> "StagedOutput":
        transaction = self._begin()
        self._restructure(transaction)
        metadata, io = transaction.table_metadata, table_of(transaction).io
        writer = file_writer(metadata, io, f"{_file_prefix(self.run_id)}-{uuid4().hex[:8]}")
        allowed = (self.overwritten.arrow, self.outside_error) if self.overwritten else None
        return StagedOutput(self, metadata, io, replace(writer, allowed=allowed))

    def _begin(self) -> Transaction:
        return begin(self.lake, self.name, NewTable(self.schema, self.properties))

    def _restructure(self, transaction: Transaction) -> None:
        """Give a replaced table the result's columns. Those that stay keep their ids, and so their partitioning."""
        metadata = transaction.table_metadata
        current = arrow_schema(metadata.schema())
        wanted = Catalog._convert_schema_if_needed(self.schema)
        if not self.replaces:
            return
        stale = [key for key in metadata.properties if key.startswith(CRS_PROPERTY) and key not in self.properties]
        if stale:
            transaction.remove_properties(*stale)
        if not self.properties.items() <= metadata.properties.items():
            transaction.set_properties(self.properties)
        if current == (target := arrow_schema(wanted)):
            return
        dropped = [old.name for old in current if old not in list(target)]
        used = {metadata.schema().find_column_name(part.source_id) for part in metadata.spec().fields}
        used |= {metadata.schema().find_column_name(part.source_id) for part in metadata.sort_order().fields}
        if needed := sorted(set(dropped) & used):
            raise BadInput(
                f"{self.name} is partitioned or sorted by {needed[0]!r}, which the result lacks or has as another "
                "type. Keep that column, or write to another table."
            )
        with transaction.update_schema(allow_incompatible_changes=True) as update:
            for name in dropped:
                update.delete_column((name,))
            for new in wanted.fields:
                if new.name in dropped or new.name not in current.names:
                    update.add_column((new.name,), new.field_type)
        with transaction.update_schema() as update:
            for name in reversed(self.schema.names):
                update.move_first(name)

    def _check_fit(self, table: Table) -> None:
        columns = {column.name: column for column in table.schema().fields}
        stored = arrow_schema(table.schema())
        given = Catalog._convert_schema_if_needed(self.schema)
        for column, as_arrow in zip(given.fields, arrow_schema(given), strict=True):
            target = columns.pop(find_column(column.name, columns, f"The output {self.name}"))
            if as_arrow.type != stored.field(target.name).type:
                try:
                    promote(column.field_type, target.field_type)
                except ResolveError:
                    raise BadInput(
                        f"{self.name} stores {target.name!r} as {target.field_type}, and the result has "
                        f"{column.field_type}. Alter the table, or use mode='replace'."
                    ) from None
            declared = table.properties.get(CRS_PROPERTY + target.name)
            if declared and self.crs.get(column.name) not in (None, "", declared):
                raise BadInput(
                    f"{self.name} holds {target.name!r} in {declared}, and the new rows are in "
                    f"{self.crs[column.name]}. Reproject them, or write to another table."
                )
        if required := [name for name, column in columns.items() if column.required]:
            raise BadInput(f"{self.name} requires the column {required[0]!r}, which the result lacks. Add it.")

    def earlier_append(self, table: Table) -> list[DataFile]:
        """The files that this task appended before it was cleared."""
        if self.mode != "append" or self.origin == self.run_id:
            return []
        history = ancestors_of(table.current_snapshot(), table.metadata)
        earlier = next((known for known in history if known.summary and known.summary[ORIGIN] == self.origin), None)
        if earlier is None and not Runs(self.lake).history(origin=self.origin, subject=self.name):
            return []
        if earlier is not None and earlier.summary and not why_spark_must_write(table):
            prefix = f"/{_file_prefix(str(earlier.summary[RUN_ID]))}-"
            live = [task for task in table.scan().plan_files() if prefix in task.file.file_path]
            whole = len(live) == int(earlier.summary["added-data-files"] or 0)
            if whole and not any(task.delete_files for task in live):
                return [task.file for task in live]
        raise BadInput(
            f"This task appended to {self.name} before it was cleared, and those rows can no longer be told from "
            "the others, so appending again could duplicate them. Use mode='overwrite' with overwrite_where."
        )


@dataclass(frozen=True)
class StagedOutput:
    """The output as it will be once committed, and the writer for its files."""

    output: Output
    metadata: TableMetadata
    io: FileIO
    writer: FileWriter

    def commit(self, written: Sequence[WrittenFile]) -> Snapshot:
        output, added = self.output, data_files(self.metadata, written)

        def stage(transaction: Transaction) -> None:
            table = table_of(transaction)
            if output.committed(table):
                return
            if output.mode is None and transaction.table_metadata.properties.get(CREATED_BY) != output.kind:
                raise BadInput(f"Another writer created {output.name} during this run. Give a mode, or another name.")
            output._restructure(transaction)
            now = transaction.table_metadata
            if now.schema().fields != self.metadata.schema().fields or now.spec() != self.metadata.spec():
                raise SpatialSkewError(f"The columns or partitioning of {output.name} changed meanwhile. Run again.")
            removed, survivors = self._removed(table)
            update = transaction.update_snapshot(output.stamp)
            with update.overwrite() if removed else update.fast_append() as change:
                for file in removed:
                    change.delete_data_file(file)
                for file in [*added, *survivors]:
                    change.append_data_file(file)

        def stage_or_abandon(transaction: Transaction) -> None:
            try:
                stage(transaction)
            except SpatialSkewError:  # Only our own refusal proves that nothing was committed.
                self.abandon()
                raise

        table = commit(output.lake, output.name, stage_or_abandon, NewTable(output.schema, output.properties))
        snapshot = output.committed(table)
        assert snapshot is not None
        return snapshot

    def abandon(self) -> None:
        discard(self.writer)

    def _removed(self, table: Table) -> tuple[list[DataFile], list[DataFile]]:
        """The files to drop, and new files for those of their rows that stay."""
        output = self.output
        if table.current_snapshot() is None:
            return [], []
        if output.mode == "append":
            return output.earlier_append(table), []
        if output.overwritten is None or output.overwritten.iceberg is None:
            return [task.file for task in table.scan().plan_files()], []
        tasks = list(table.scan(output.overwritten.iceberg).plan_files())
        inside = _StrictMetricsEvaluator(table.schema(), output.overwritten.iceberg).eval
        mixed = [task for task in tasks if not inside(task.file)]
        return [task.file for task in tasks], [file for task in mixed for file in self._survivors(table, task)]

    def _survivors(self, table: Table, task: FileScanTask) -> list[DataFile]:
        assert self.output.overwritten is not None
        test = self.output.overwritten.arrow
        batches = ArrowScan(table.metadata, table.io, table.schema(), AlwaysTrue()).to_record_batches([task])
        rows = (pa.Table.from_batches([batch]).filter(~test | test.is_null()) for batch in batches)
        return data_files(self.metadata, replace(self.writer, allowed=None).write(rows))

    def save_note(self, text: str) -> None:
        """Keep a run's measurements beside the table until they are recorded, for a retry after the commit."""
        note = self.io.new_output(_note_location(self.metadata, self.output.run_id))
        # Some table stores take only Iceberg's own files. The rows matter more than the note.
        with suppress(OSError), note.create(overwrite=True) as file:
            file.write(text.encode())


def _file_prefix(run_id: str) -> str:
    """A user may choose any text as a run id."""
    return sha256(run_id.encode()).hexdigest()[:24]


def _note_location(metadata: TableMetadata, run_id: str) -> str:
    return f"{metadata.location}/metadata/spatial-skew-{_file_prefix(run_id)}.json"


def read_note(table: Table, run_id: str) -> str | None:
    note = table.io.new_input(_note_location(table.metadata, run_id))
    if not note.exists():
        return None
    with note.open() as file:
        return file.read().decode()


def drop_note(table: Table, run_id: str) -> None:
    with suppress(OSError):
        table.io.delete(_note_location(table.metadata, run_id))
