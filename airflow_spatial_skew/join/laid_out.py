"""A side whose files are already grouped by place. Tasks read its cells themselves, and it is never shuffled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from airflow_spatial_skew.cluster.sources import FileSource, Source
from airflow_spatial_skew.geometry.compiled import Floats, Ints
from airflow_spatial_skew.geometry.index import BoxIndex, Pairs
from airflow_spatial_skew.join.rows import SOLE, Rows, with_roles
from airflow_spatial_skew.join.sample import Sample
from airflow_spatial_skew.join.spec import JoinSpec, Side
from airflow_spatial_skew.tables.splits import Chunk, Split, SplitReader, deal_evenly

PATCHES, PATCH_ROWS = 10_000, 256


@dataclass(frozen=True)
class FileCells:
    """Each row of this side is in one cell, so each pair is found once.

    A cell is a run of the layout's grid, and its one box can span a continent. So its rows are covered by patches.
    """

    spec: JoinSpec
    side: int
    files: SplitReader
    splits: Sequence[Sequence[Split]]
    patches: Floats
    patch_cells: Ints

    @classmethod
    def of(cls, spec: JoinSpec, side: Side, source: FileSource, sample: Sample) -> "FileCells":
        """The sample is that of a `surveyed` source."""
        groups: dict[object, list[Split]] = {}
        for split in source.splits:
            groups.setdefault(source.cells[split.path], []).append(split)
        found = sample.surveyed
        patches = np.concatenate([np.empty((0, 4)), *(boxes for _, boxes in found)])
        parts = np.repeat(np.array([part for part, _ in found], int), [len(boxes) for _, boxes in found])
        cells = cls(spec, side.number, source.files, list(groups.values()), patches, parts)
        return replace(cells, patch_cells=cells.holding(parts))

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def extents(self) -> Floats:
        extents = np.full((len(self), 4), np.nan)
        np.fmin.at(extents[:, :2], self.patch_cells, self.patches[:, :2])
        np.fmax.at(extents[:, 2:], self.patch_cells, self.patches[:, 2:])
        return extents

    def holding(self, parts: Ints) -> Ints:
        """The cell of each of these splits."""
        cells = np.zeros(sum(map(len, self.splits)), int)
        for cell, splits in enumerate(self.splits):
            cells[[split.number for split in splits]] = cell
        return cells[parts]

    def reached_by(self, boxes: Floats) -> Pairs:
        """Each row with each cell that its box touches, by row. With none, it gets the number after the last cell."""
        width, lone, codes = len(self) + 1, np.ones(len(boxes), bool), []
        for rows, patches in BoxIndex(boxes).overlaps(self._index):
            lone[rows] = False
            codes.append(_distinct(rows.astype(np.int64) * width + self.patch_cells[patches]))
        rows, cells = np.divmod(_distinct(np.concatenate([*codes, np.flatnonzero(lone) * width + len(self)])), width)
        return rows, cells

    def read(self, cell: int, bucket: int, buckets: int) -> list[pa.Table]:
        side, splits = self.spec.sides[self.side], self.splits[cell]
        mine = deal_evenly(splits, np.array([split.size for split in splits], float), buckets)[bucket]
        chunks = (chunk for split in mine for chunk in self.files.read(split, side.read))
        return [
            with_roles(side, Rows.read(self.spec, side, chunk, checked=True).table, chunk.ids, SOLE) for chunk in chunks
        ]

    @cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex(self.patches)


def _distinct(codes: Ints) -> Ints:
    """np.unique hashes integers, which takes several times as long as sorting them."""
    codes.sort()
    return codes.compress(np.diff(codes, prepend=-1) != 0)


def surveyed(spec: JoinSpec, side: Side, source: Source) -> Source:
    """If it is laid out, the source also finds its patches while it is sampled, and checks every shape."""
    if not isinstance(source, FileSource) or not source.cells:
        return source
    located, rows = replace(side, carried=()), sum(split.rows for split in source.splits)

    def cover(chunk: Chunk) -> tuple[int, Floats]:
        return chunk.part, _patches(Rows.read(spec, located, chunk).boxes, max(rows // PATCHES, PATCH_ROWS))

    return replace(source, survey=cover)


def _patches(boxes: Floats, rows: int) -> Floats:
    """Boxes around runs of these rows, which are sorted by place. A run ends early at one of the longest leaps."""
    boxes = boxes[~np.isnan(boxes[:, 0])] if np.isnan(boxes[:, 0]).any() else boxes
    if not len(boxes):
        return boxes
    with np.errstate(over="ignore", invalid="ignore"):
        leaps = abs(np.diff(boxes[:, 0])) + abs(np.diff(boxes[:, 1]))
    count = min(len(boxes) // rows + 8, len(leaps))
    longest = np.argpartition(leaps, -count)[-count:] if count else np.empty(0, int)
    starts = np.union1d(np.arange(0, len(boxes), rows), longest + 1)
    merges = (np.minimum, np.minimum, np.maximum, np.maximum)
    return np.column_stack([merge.reduceat(boxes[:, edge], starts) for edge, merge in enumerate(merges)])
