"""What Iceberg's metadata alone says about a table's files. It imports no PySpark or numba."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from pyiceberg.conversions import from_bytes
from pyiceberg.expressions import AlwaysTrue, BooleanExpression
from pyiceberg.manifest import DataFile, DataFileContent, ManifestEntry
from pyiceberg.table import ManifestGroupPlanner, Table
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.types import DoubleType, FloatType, LongType

from airflow_spatial_skew.layout.columns import BOX, Layout
from airflow_spatial_skew.tables.scan import Scan

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class LiveFile:
    file: DataFile
    sequence: int
    slice: str
    """Its partition under the user's own fields, such as the day."""
    version: int | None = None
    """None for a foreign file: one that we did not write, or whose statistics are gone."""
    cell: int | None = None
    box: Box | None = None
    claimed_cell: int | None = None
    """The one cell that its rows name. Good for counting, and for no more: another writer may have moved them."""

    @property
    def ours(self) -> bool:
        return self.version is not None

    @property
    def location(self) -> str:
        return self.file.file_path

    @property
    def rows(self) -> int:
        return self.file.record_count

    @property
    def size(self) -> int:
        return self.file.file_size_in_bytes


@dataclass(frozen=True)
class Inventory:
    """The files of one snapshot."""

    layout: Layout | None
    files: list[LiveFile]
    deletes: list[ManifestEntry]

    @classmethod
    def of(cls, scan: Scan, only: BooleanExpression | None = None) -> "Inventory":
        """`only` keeps the files that may hold such rows. The scan's own filter is not applied."""
        metadata, io = scan.table.metadata, scan.table.io
        layout, specs = Layout.of(metadata), metadata.specs()
        cell_id = layout.ids["cell"] if layout else None
        planner = ManifestGroupPlanner(metadata, io, only or AlwaysTrue())
        manifests = scan.snapshot.manifests(io) if scan.snapshot else []
        entries: Iterable[ManifestEntry] = chain.from_iterable(planner.plan_manifest_entries(manifests))
        files, deletes = [], []
        for entry in entries:
            file = entry.data_file
            if file.content != DataFileContent.DATA:
                deletes.append(entry)
                continue
            parts = enumerate(specs[file.spec_id].fields)
            own = repr([(part.field_id, file.partition[at]) for at, part in parts if part.source_id != cell_id])
            live = LiveFile(file, entry.sequence_number or 0, own)
            files.append(_described(live, layout) if layout else live)
        return cls(layout, sorted(files, key=lambda each: each.location), deletes)

    @property
    def has_equality_deletes(self) -> bool:
        return any(entry.data_file.content == DataFileContent.EQUALITY_DELETES for entry in self.deletes)

    def deletes_of(self, live: LiveFile) -> set[DataFile]:
        """The files of position deletes that may apply to it."""
        return self._delete_index.for_data_file(live.sequence, live.file, live.file.partition)

    @cached_property
    def _delete_index(self) -> DeleteFileIndex:
        index = DeleteFileIndex()
        for entry in self.deletes:
            index.add_delete_file(entry, entry.data_file.partition)
        return index


def bound(bounds: Mapping[int, bytes] | None, field_id: int, real: bool = False) -> Any:
    """A number in a file's lower or upper bounds. Its width is that of the column when the file was written."""
    if (raw := (bounds or {}).get(field_id)) is None:
        return None
    if real:
        return from_bytes(FloatType() if len(raw) == 4 else DoubleType(), raw)
    return from_bytes(LongType(), raw)


def _described(live: LiveFile, layout: Layout) -> LiveFile:
    file, ids = live.file, layout.ids
    version, cell = (bound(file.lower_bounds, ids[role]) for role in ("version", "cell"))
    live = replace(live, claimed_cell=cell if cell == bound(file.upper_bounds, ids["cell"]) else None)
    if layout.marker not in live.location.rpartition("/")[2]:
        return live
    ends = (file.lower_bounds, file.lower_bounds, file.upper_bounds, file.upper_bounds)
    west, south, east, north = (bound(end, ids[side], real=True) for end, side in zip(ends, BOX, strict=True))
    shapeless = (file.null_value_counts or {}).get(ids["xmin"]) == file.record_count
    if version is None or cell is None or (None in (west, south, east, north) and not shapeless):
        return live
    return replace(live, version=version, cell=cell, box=None if shapeless else (west, south, east, north))


def typical_slices(files: Iterable[LiveFile]) -> float:
    """How many of the user's own partitions share the rows. Nearly empty ones hardly count."""
    sizes = tally((file.slice, file.rows) for file in files).values()
    return max(sum(sizes) ** 2 / max(sum(size * size for size in sizes), 1), 1)


def tally(pairs: Iterator[tuple[Any, int]]) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for key, amount in pairs:
        totals[key] += amount
    return totals


def laid_out_geometry(table: Table) -> str | None:
    """The geometry that the table is laid out by, as `GeometryColumn.name`."""
    layout = Layout.of(table.metadata)
    return layout.geometry(".".join(table.name())).name if layout else None


def layout_columns(table: Table) -> list[str]:
    """The bookkeeping columns that the layout added."""
    layout = Layout.of(table.metadata)
    return [field.name for field in table.schema().fields if layout and field.field_id in layout.ids.values()]
