"""How a task reads Parquet row groups itself. It imports no PyIceberg, which is slow to load."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow.fs import FileSystem

from airflow_spatial_skew.arrow import conform
from airflow_spatial_skew.errors import BadInput, SpatialSkewError
from airflow_spatial_skew.tables.deletes import DeleteFile, Positions, deleted_rows

POSITION_BITS = 40
CHUNK_BYTES = 32 << 20
CHUNK_ROWS = 1 << 19
_GOLDEN = (5**0.5 - 1) / 2
_SLIVER = 0.02
"""Less than this much of a task is not worth reading a row group for."""
_POINT_HEADER = b"\x01\x01\0\0\0"
_POSITION = "\0position"


@dataclass(frozen=True)
class Chunk:
    """Some rows of an input."""

    table: pa.Table
    part: int
    """The split or Spark partition that they come from."""
    positions: NDArray[np.int64]
    describe: Callable[[int], str]
    """Names one of the rows, for an error message."""

    @property
    def ids(self) -> NDArray[np.int64]:
        """Unique in the input, and the same when a task is retried."""
        return self.positions + (self.part << POSITION_BITS)

    def take(self, rows: NDArray[np.intp]) -> "Chunk":
        return Chunk(self.table.take(rows), self.part, self.positions[rows], lambda row: self.describe(int(rows[row])))


@dataclass(frozen=True)
class Split:
    """One of the runs of row groups that a file is cut into. Usually it is a single row group."""

    number: int
    filesystem: FileSystem
    path: str
    run: int
    runs: int
    rows: int
    """An estimate."""
    size: int
    share: tuple[float, float] = (0, 1)
    """The part of its rows to read. Rows are dealt evenly, so each share of a sorted file costs alike."""
    partition: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The values that its folders give to all its rows."""
    location: str = ""
    """The file as its table names it."""
    deletes: Sequence[DeleteFile] = ()


@dataclass(frozen=True)
class SplitReader:
    schema: pa.Schema
    stored_as: Mapping[str, int] | Mapping[str, str]
    """Each column's field id, or for files outside a table its name. One that a file lacks is null."""
    partition_columns: frozenset[str] = frozenset()
    """Those that every file of an Iceberg table must have."""
    where: pc.Expression | None = None
    where_columns: Sequence[str] = ()

    def read(self, split: Split, columns: Sequence[str], chunk_rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        schema = pa.schema([self.schema.field(name) for name in dict.fromkeys([*columns, *self.where_columns])])
        with _open(split) as file:
            stored = self._stored_names(file, split)
            groups = _row_groups(file, split)
            present = list({stored[name] for name in schema.names if name in stored})
            if not groups:
                return
            position, deleted = 0, _deleted(file, split)
            for batch in file.iter_batches(_batch_rows(file, groups, chunk_rows), groups, present, use_threads=False):
                table = self._table(batch, schema, stored, split)
                positions = np.arange(position, position + batch.num_rows)
                table, positions = self._keep(table, positions, split.share, deleted)
                position += batch.num_rows
                if table.num_rows:
                    yield Chunk(table.select(columns), split.number, positions, self._describer(split, positions))

    def point_count(self, split: Split, columns: Sequence[str]) -> int | None:
        """The split's rows, if its footer proves that this column of WKB, or this x and y, holds only points."""
        if self.where is not None or split.deletes:
            return None
        with _open(split) as file:
            name, groups = self._stored_names(file, split).get(columns[0]), _row_groups(file, split)
            if len(columns) == 1 and not (name and _holds_only_points(file.metadata, groups, name)):
                return None
            return sum(file.metadata.row_group(group).num_rows for group in groups)

    def _table(self, batch: pa.RecordBatch, schema: pa.Schema, stored: Mapping[str, str], split: Split) -> pa.Table:
        def values(name: str, kind: pa.DataType) -> pa.Array:
            if name in stored:
                return batch[stored[name]]
            value = split.partition.get(str(self.stored_as.get(name)))
            return pa.nulls(batch.num_rows, kind) if value is None else pa.repeat(value, batch.num_rows)

        try:
            return conform(pa.Table.from_arrays(list(map(values, schema.names, schema.types)), schema.names), schema)
        except pa.ArrowInvalid as error:
            raise BadInput(
                f"{split.path} has a value that no table can hold ({error}). Leave its column out."
            ) from None

    def _stored_names(self, file: pq.ParquetFile, split: Split) -> dict[str, str]:
        """A table's columns are found by field id: a file keeps the names that they had when it was written."""
        if any(isinstance(key, str) for key in self.stored_as.values()):
            return {name: str(key) for name, key in self.stored_as.items() if key in file.schema_arrow.names}
        by_id = {int((each.metadata or {}).get(b"PARQUET:field_id", -1)): each.name for each in file.schema_arrow}
        stored = {name: by_id[int(key)] for name, key in self.stored_as.items() if key in by_id}
        if -1 in by_id or not self.partition_columns <= stored.keys():
            raise SpatialSkewError(
                f"{split.path} lacks field ids or a partition column, which Iceberg's writers store. "
                "Set spark.spatial_skew.direct=false, so that Spark reads it."
            )
        return stored

    def _keep(
        self, table: pa.Table, positions: Positions, share: tuple[float, float], deleted: Positions
    ) -> tuple[pa.Table, Positions]:
        if share != (0, 1) or len(deleted):
            lots = positions * _GOLDEN
            lots -= np.floor(lots)
            is_mine, first = (lots >= share[0]) & (lots < share[1]), positions[0]
            is_mine[deleted[slice(*deleted.searchsorted([first, first + len(positions)]))] - first] = False
            mine = np.flatnonzero(is_mine)
            table, positions = table.take(mine), positions[mine]
        if self.where is not None:
            table = table.append_column(_POSITION, pa.array(positions)).filter(self.where)
            positions = table[_POSITION].to_numpy()
        return table, positions

    def _describer(self, split: Split, positions: NDArray[np.int64]) -> Callable[[int], str]:
        def describe(row: int) -> str:
            position, label = int(positions[row]), label_column(self.schema)
            with _open(split) as file:
                before = _rows_before(file, split)
            place = f"row {before + position + 1:,} of {split.path}"
            for chunk in (
                replace(self, where=None).read(replace(split, share=(0, 1), deletes=()), [label]) if label else ()
            ):
                if position <= chunk.positions[-1]:
                    return f"{place}, where {label} = {chunk.table[0][position - chunk.positions[0]].as_py()!r}"
            return place

        return describe


def label_column(schema: pa.Schema) -> str | None:
    """The column by which a person most likely knows a row."""
    plain = [each.name for each in schema if pa.types.is_integer(each.type) or "string" in str(each.type)[:12]]
    return next((name for name in plain if name.lower().endswith("id")), plain[0] if plain else None)


def open_parquet(path: str, filesystem: FileSystem | None = None, int96_unit: str = "us") -> pq.ParquetFile:
    return pq.ParquetFile(
        path,
        filesystem=filesystem,
        arrow_extensions_enabled=False,
        coerce_int96_timestamp_unit=int96_unit,
        buffer_size=1 << 20,
        pre_buffer=False,
    )


def _open(split: Split) -> pq.ParquetFile:
    try:
        return open_parquet(split.path, split.filesystem)
    except FileNotFoundError:
        raise SpatialSkewError(
            f"{split.path} is gone: its snapshot has expired, or it was deleted. Run again."
        ) from None


def _row_groups(file: pq.ParquetFile, split: Split) -> list[int]:
    """The runs cover the file exactly once, even if the manifest's split offsets are wrong."""
    count = file.num_row_groups
    return list(range(count * split.run // split.runs, count * (split.run + 1) // split.runs))


def _holds_only_points(footer: pq.FileMetaData, groups: Sequence[int], name: str) -> bool:
    """Values sort by their bytes, so all begin as the least and the greatest both do."""
    places = [at for at in range(footer.num_columns) if footer.schema.column(at).path == name]
    ranges = [footer.row_group(group).column(at).statistics for group in groups for at in places]
    ends = [end for each in ranges for end in ((each.min, each.max) if each and each.has_min_max else [None])]
    return bool(places) and all(isinstance(end, bytes) and end.startswith(_POINT_HEADER) for end in ends)


def _rows_before(file: pq.ParquetFile, split: Split) -> int:
    return sum(file.metadata.row_group(group).num_rows for group in range(_row_groups(file, split)[0]))


def _deleted(file: pq.ParquetFile, split: Split) -> Positions:
    """Counted from the split's first row."""
    if not split.deletes:
        return np.empty(0, np.int64)
    return deleted_rows(split.location, split.deletes) - _rows_before(file, split)


def _batch_rows(file: pq.ParquetFile, groups: Sequence[int], most: int) -> int:
    stats = [file.metadata.row_group(group) for group in groups]
    width = max((group.total_byte_size / max(group.num_rows, 1) for group in stats), default=1)
    return int(min(max(CHUNK_BYTES / max(width, 1), 1), most))


def assign_whole(splits: Sequence[Split], tasks: int) -> list[list[Split]]:
    """At most `tasks` runs of splits, of about equal size."""
    sizes = np.array([split.size + 1 for split in splits], float)
    owners = ((np.cumsum(sizes) - sizes / 2) / max(sizes.sum(), 1) * tasks).astype(int)
    assignments: dict[int, list[Split]] = {}
    for split, owner in zip(splits, owners, strict=True):
        assignments.setdefault(owner, []).append(split)
    return list(assignments.values()) or [[]]


def assign_evenly(
    splits: Sequence[Split], costs: NDArray[np.float64], tasks: int, byte_cost: float = 0
) -> list[list[Split]]:
    """Lay the splits end to end by cost, and cut that line into `tasks` lengths that take equally long.

    Each task that has a share of a split decodes all of it, at `byte_cost` for each stored byte.
    """
    costs = costs + costs.sum() * 1e-9 + 1e-9
    reads = np.array([split.size for split in splits], float) * byte_cost
    mean, longest = float(costs.sum() + reads.sum()) / tasks, float(reads.max(initial=0))
    low, high = max(mean, longest * (1 + 2 * _SLIVER)), (mean + 2 * longest) * (1 + 2 * _SLIVER)
    while high > low * (1 + _SLIVER / 10):
        budget = (low + high) / 2
        low, high = (low, budget) if len(_shares(costs, reads, budget)) <= tasks else (budget, high)
    assignments = [
        [replace(splits[at], share=share) for at, share in assignment] for assignment in _shares(costs, reads, high)
    ]
    return assignments + [[] for _ in range(tasks - len(assignments))]


def _shares(
    costs: NDArray[np.float64], reads: NDArray[np.float64], budget: float
) -> list[list[tuple[int, tuple[float, float]]]]:
    """Fill one task after another. The budget must exceed every read."""
    assignments: list[list[tuple[int, tuple[float, float]]]] = [[]]
    room = budget
    for at, (cost, read) in enumerate(zip(costs.tolist(), reads.tolist(), strict=True)):
        done = 0.0
        while done < 1:
            if assignments[-1] and room - read < min(cost * (1 - done), budget * _SLIVER):
                assignments.append([])
                room = budget
            share = done, min(done + (room - read) / cost, 1)
            assignments[-1].append((at, share))
            done, room = share[1], room - read - cost * (share[1] - done)
    return assignments
