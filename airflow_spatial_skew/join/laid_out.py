"""A side whose files are already grouped by place. Tasks read its cells themselves, and it is never shuffled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from airflow_spatial_skew.cluster.sources import FileSource
from airflow_spatial_skew.geometry.compiled import Floats, Ints
from airflow_spatial_skew.geometry.index import BoxIndex, Pairs
from airflow_spatial_skew.join.rows import SOLE, Rows, relation_of, with_roles
from airflow_spatial_skew.join.spec import RIGHT, JoinSpec
from airflow_spatial_skew.model.errors import SpatialSkewError
from airflow_spatial_skew.tables.splits import Split, SplitReader, deal_evenly


@dataclass(frozen=True)
class FileCells:
    """Cells may overlap. Each row of this side is in one of them, so each pair is found once."""

    spec: JoinSpec
    side: int
    files: SplitReader
    splits: Sequence[Sequence[Split]]
    extents: Floats
    """Around all shapes of each cell; NaN if it has none."""

    @classmethod
    def of(cls, spec: JoinSpec, side: int, source: FileSource) -> "FileCells":
        groups: dict[object, list[Split]] = {}
        for split in source.splits:
            groups.setdefault(source.places[split.path].cell, []).append(split)
        extents = np.full((len(groups), 4), np.nan)
        for cell, splits in enumerate(groups.values()):
            if boxes := [box for split in splits if (box := source.places[split.path].box)]:
                extents[cell] = [*np.min(boxes, axis=0)[:2], *np.max(boxes, axis=0)[2:]]
        return cls(spec, side, source.files, list(groups.values()), extents)

    def __len__(self) -> int:
        return len(self.splits)

    def holding(self, parts: Ints) -> Ints:
        """The cell of each of these splits."""
        cells = np.zeros(sum(map(len, self.splits)), int)
        for cell, splits in enumerate(self.splits):
            cells[[split.number for split in splits]] = cell
        return cells[parts]

    def reached_by(self, boxes: Floats) -> Pairs:
        """Each row with each cell that its box touches, by row. With none, it gets the number after the last cell."""
        found = [np.array(pairs) for pairs in BoxIndex(boxes).overlaps(self._index)]
        rows, cells = np.concatenate([np.empty((2, 0), np.int32), *found], axis=1)
        lone = np.flatnonzero(np.bincount(rows, minlength=len(boxes)) == 0)
        rows, cells = np.concatenate([rows, lone]), np.concatenate([cells, np.full(len(lone), len(self))])
        order = np.argsort(rows)
        return rows[order], cells[order]

    def read(self, cell: int, bucket: int, buckets: int) -> list[pa.Table]:
        side, splits, tables = self.spec.sides[self.side], self.splits[cell], []
        for split in deal_evenly(splits, np.array([split.size for split in splits], float), buckets)[bucket]:
            for chunk in self.files.read(split, side.read):
                rows, (low, high) = Rows.read(self.spec, side, chunk), self.extents[cell].reshape(2, 2)
                boxes = rows.shapes.boxes
                if not (np.isnan(boxes[:, 0]) | ((boxes[:, :2] >= low) & (boxes[:, 2:] <= high)).all(axis=1)).all():
                    raise SpatialSkewError(f"{split.path} has shapes outside its recorded box. Rewrite the layout.")
                tables.append(with_roles(side, rows.table, chunk.ids, SOLE))
        return tables

    @cached_property
    def _index(self) -> BoxIndex:
        relation = relation_of(self.spec)
        assert relation is not None
        return BoxIndex(relation.grown(self.extents.clip(-1e300, 1e300)) if self.side == RIGHT else self.extents)
