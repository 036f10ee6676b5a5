"""Sampling a table of points from some of its row groups. Footers count the rest, and prove that they hold no giant."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeGuard, TypeVar

import numpy as np

from airflow_spatial_skew.geometry.compiled import Floats, Ints
from airflow_spatial_skew.spark.shuffle import Pass
from airflow_spatial_skew.tables.sources import FileSource, Source, Summarise, Totals, drawing
from airflow_spatial_skew.tables.splits import Split, assign_whole

T = TypeVar("T")

STRIDE = 4
"""One row group in this many is read. A pile that the sample misses is thus at most as long."""
FEWEST_SPLITS, FEWEST_ROWS = 16, 4_000_000
MOST_ASSOCIATION = 0.05
_BINS = 8


class Counted(NamedTuple):
    """A split that holds only points."""

    seed: int
    part: int
    rows: int
    is_read: bool


def has_many_row_groups(source: Source) -> TypeGuard[FileSource]:
    return (
        isinstance(source, FileSource)
        and source.known_rows is None
        and len(source.splits) >= FEWEST_SPLITS
        and sum(split.rows for split in source.splits) >= FEWEST_ROWS
    )


def sample_row_groups(
    source: FileSource, columns: Sequence[str], size: int, seed: int, summarise: Summarise[T], tasks: int
) -> Pass[T | Totals | Counted]:
    """As `source.sample`. The weights and totals are those of the splits that were read."""
    base, files = size / sum(split.rows for split in source.splits), source.files

    def draw(_: int, assigned: Iterator[list[Split]]) -> Iterator[T | Totals | Counted]:
        for split in chain.from_iterable(assigned):
            rows = files.point_count(split, columns)
            # The place in each stride moves on, or files that are sorted alike would all show the same part.
            is_read = rows is None or split.number % STRIDE == split.number // STRIDE % STRIDE
            if rows is not None:
                yield Counted(seed, split.number, rows, is_read)
            if is_read:
                yield from drawing(base if rows is None else base * STRIDE, seed, summarise)(files.read(split, columns))

    return Pass(assign_whole(source.splits, source.sampling_tasks(tasks)), draw)


def are_alike(parts: Ints, places: Floats) -> bool:
    """Whether a row's part says next to nothing of its place, by the chi-squared test's effect size."""
    if len(np.unique(parts)) < STRIDE:
        return False
    cuts = np.quantile(places, np.arange(1, _BINS) / _BINS, axis=0, method="lower")
    squares = np.searchsorted(cuts[:, 0], places[:, 0]) * _BINS + np.searchsorted(cuts[:, 1], places[:, 1])
    lines, columns = (np.unique(each, return_inverse=True)[1] for each in (parts, squares))
    seen = np.zeros((lines.max() + 1, columns.max() + 1))
    np.add.at(seen, (lines, columns), 1)
    expected = np.outer(seen.sum(axis=1), seen.sum(axis=0)) / len(parts)
    excess = ((seen - expected) ** 2 / expected).sum() - lines.max() * columns.max()
    return bool(excess <= MOST_ASSOCIATION * len(parts))
