"""An input whose rows tasks get as Arrow chunks, from Parquet files or through Spark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_spatial_skew.arrow import is_bytes, is_text
from airflow_spatial_skew.spark.shuffle import Pass
from airflow_spatial_skew.tables.splits import Chunk, Split, SplitReader, assign_evenly, assign_whole

if TYPE_CHECKING:
    from airflow_spatial_skew.tables.iceberg_input import IcebergInput
    from airflow_spatial_skew.tables.parquet_files import ParquetFiles

T = TypeVar("T")
Floats = NDArray[np.float64]
Work = Callable[[Iterator[Chunk]], Iterable[T]]
Summarise = Callable[[Chunk, Floats], T]
"""Gets sampled rows, and how many rows each of them stands for."""

TASK_BYTES = 128 << 20
READ_COST = 3
"""Nanoseconds to decode a stored byte of Parquet: from 2 for shapes to 5 for wide rows of numbers."""


class Totals(NamedTuple):
    """Exact figures for a part of an input."""

    seed: int
    """That of the sample which it belongs to."""
    rows: int
    longest: int
    """The most bytes in the column that the sample is weighed by."""


class Source(ABC):
    label: str
    schema: pa.Schema
    reader: str

    @abstractmethod
    def map(self, columns: Sequence[str], work: Work[T], tasks: int, costs: Floats | None = None) -> Pass[T]:
        """Run `work` over all rows. Given each part's nanoseconds, the `tasks` get equal work; else that is a hint."""

    @abstractmethod
    def sample(
        self, columns: Sequence[str], size: int, seed: int, summarise: Summarise[T], tasks: int
    ) -> tuple[Pass[T | Totals], list[Totals]]:
        """About `size` seeded rows, and the totals so far. A long first column is likelier drawn, so giants show up."""

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """An estimate of these columns' size in memory."""

    def knowing(self, rows: int) -> "Source | None":
        """The same source, if it would sample better for knowing its row count."""
        return None

    def expecting(self, name: str, longest: int) -> "Source":
        """The same source, ready for a value of this many bytes in every row of the column."""
        return self

    def with_stable_order(self, columns: Sequence[str]) -> "Source":
        """The same rows, at positions that a retried task repeats."""
        return self


def chances(base: Any, length: Any, mean_length: float) -> Any:
    """Half of a sample is drawn by row, and half by byte. This serves NumPy arrays and Spark columns."""
    return base if base >= 1 else (length / max(mean_length, 1) + 1) * (base / 2)


def first_lengths(chunk: Chunk) -> NDArray[Any]:
    first = chunk.table.column(0)
    if is_bytes(first.type) or is_text(first.type):
        return np.asarray(pc.binary_length(first).fill_null(0))
    return np.ones(chunk.table.num_rows)


def thinned(chunk: Chunk, odds: Any, seed: int, summarise: Summarise[T], so_far: Any = 1) -> Iterator[T]:
    """Keep rows so that each has these odds in all, or those that it had of coming `so_far` if they are lower."""
    count = chunk.table.num_rows
    odds = np.broadcast_to(np.minimum(odds, so_far), count)
    lots = np.random.default_rng([seed, chunk.part, chunk.positions[0]]).random(count)
    if (drawn := np.flatnonzero(lots * so_far < odds)).size:
        yield summarise(chunk.take(drawn), 1 / odds[drawn])


def drawing(base: float, seed: int, summarise: Summarise[T]) -> Work[T | Totals]:
    """Counts all rows, and draws about that share of them."""

    def draw(chunks: Iterator[Chunk]) -> Iterator[T | Totals]:
        for chunk in chunks:
            lengths = first_lengths(chunk)
            yield Totals(seed, len(lengths), int(lengths.max()))
            yield from thinned(chunk, chances(base, lengths, lengths.mean()), seed, summarise)

    return draw


@dataclass(frozen=True)
class FileSource(Source):
    label: str
    files: SplitReader
    splits: Sequence[Split]
    origin: "IcebergInput | ParquetFiles"
    known_rows: int | None = None
    reader = "direct"

    @property
    def schema(self) -> pa.Schema:
        return self.files.schema

    @property
    def stored_bytes(self) -> int:
        return sum(split.size for split in self.splits)

    def only(self, numbers: Sequence[int]) -> "FileSource":
        return replace(self, splits=[replace(self.splits[old], number=new) for new, old in enumerate(numbers)])

    def map(self, columns: Sequence[str], work: Work[T], tasks: int, costs: Floats | None = None) -> Pass[T]:
        if costs is None:
            assignments = assign_whole(self.splits, tasks)
        else:
            assignments = assign_evenly(
                self.splits, np.pad(costs, (0, len(self.splits) - len(costs))), tasks, READ_COST
            )
        files = self.files

        def run(_: int, assigned: Iterator[list[Split]]) -> Iterable[T]:
            [assignment] = assigned
            return work(chunk for split in assignment for chunk in files.read(split, columns))

        return Pass(assignments, run)

    def sample(
        self, columns: Sequence[str], size: int, seed: int, summarise: Summarise[T], tasks: int
    ) -> tuple[Pass[T | Totals], list[Totals]]:
        base = size / max(self.known_rows or sum(split.rows for split in self.splits), 1)
        return self.map(columns, drawing(base, seed, summarise), self.sampling_tasks(tasks)), []

    def sampling_tasks(self, slots: int) -> int:
        return max(min(slots, self.stored_bytes >> 22), self.stored_bytes // (4 * TASK_BYTES), 1)

    def row_bytes(self, columns: Sequence[str]) -> float:
        if not columns or not self.splits:
            return 0
        head = next(replace(self.files, where=None).read(max(self.splits, key=lambda s: s.size), columns, 1024), None)
        return float(head.table.nbytes / head.table.num_rows) if head else 0

    def knowing(self, rows: int) -> "Source | None":
        selective = self.known_rows is None and 0 < rows < sum(split.rows for split in self.splits) / 4
        return replace(self, known_rows=rows) if selective else None
