"""The stage before the join: each row goes to the pieces that may hold its matches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airflow_spatial_skew.cluster.exchange import Parcel, Post
from airflow_spatial_skew.cluster.meter import Counts
from airflow_spatial_skew.geometry.compiled import Ints
from airflow_spatial_skew.geometry.index import Pairs
from airflow_spatial_skew.join.keys import has_null, hash_keys
from airflow_spatial_skew.join.plan import KeyGroups, Plan
from airflow_spatial_skew.join.rows import COPY, HOME, SOLE, Rows, with_roles
from airflow_spatial_skew.join.spec import JoinSpec, Side
from airflow_spatial_skew.tables.splits import Chunk

GIANT_VERTICES = 1000
GIANT_COPIES = 3


class Label(NamedTuple):
    """A parcel's side, and how many of its rows belong to each of the task's pieces. Giants belong to none."""

    side: int
    sizes: Ints | None = None


@dataclass(frozen=True)
class Router:
    spec: JoinSpec
    side: Side
    plan: Plan
    post: Post
    giant_vertices: int
    """How many vertices of giant shapes each task may set aside, for every worker to get once."""

    def route(self, chunks: Iterator[Chunk], counts: Counts) -> Iterator[tuple[int, tuple[Label, Parcel]]]:
        plan, side, allowance = self.plan, self.side, self.giant_vertices
        for chunk in chunks:
            read, ids = Rows.read(self.spec, side, chunk), chunk.ids
            rows, pieces = plan.salt(side.number, *self._cells(read), ids)
            if allowance > 0:
                vertices = read.shapes.vertices
                is_giant = (vertices >= GIANT_VERTICES) & (np.bincount(rows, minlength=len(read)) >= GIANT_COPIES)
                is_giant &= np.cumsum(vertices * is_giant) <= allowance
                if is_giant.any():
                    allowance -= int(vertices[is_giant].sum())
                    giants = with_roles(side, read.table.filter(is_giant), ids[is_giant], COPY)
                    yield plan.tasks, (Label(side.number), self.post.pack(giants))
                    rows, pieces = rows[~is_giant[rows]], pieces[~is_giant[rows]]
            order = np.argsort(pieces, kind="stable")
            table = read.table.take(rows[order])
            if side.preserved:
                table = with_roles(side, table, ids[rows[order]], _roles(rows)[order])
            sizes = np.bincount(pieces, minlength=len(plan.pieces))
            bounds = np.concatenate([[0], np.cumsum(sizes)])[plan.task_starts]
            tasks = np.flatnonzero(np.diff(bounds)).tolist()
            for task, parcel in zip(tasks, self.post.pack_runs(table, [*bounds[tasks], bounds[-1]]), strict=True):
                yield task, (Label(side.number, sizes[plan.task_starts[task] : plan.task_starts[task + 1]]), parcel)
            counts["rows_in"] += len(read)
            counts["rows_out"] += table.num_rows
            counts["shuffle_bytes"] += table.nbytes

    def _cells(self, read: Rows) -> Pairs:
        groups, idle = self.plan.cells, self.plan.idle_cell
        if not isinstance(groups, KeyGroups):
            boxes = np.where(has_null(read.keys)[:, None], np.nan, read.boxes) if self.side.keys else read.boxes
            rows, cells = groups.reached_by(boxes)
        else:
            useless = has_null(read.keys) | (np.isnan(read.boxes[:, 0]) if self.side.geometry else False)
            rows, cells = np.arange(len(read)), np.where(useless, idle, groups.holding(hash_keys(read.keys)))
        if (not self.side.preserved or self.spec.options.how == "semi") and cells.max(initial=0) == idle:
            return rows[cells != idle], cells[cells != idle]
        return rows, cells


def _roles(rows: Ints) -> Ints:
    """The copies of a row are next to each other."""
    first, last = np.diff(rows, prepend=-1) != 0, np.diff(rows, append=-1) != 0
    return np.where(first, np.where(last, SOLE, HOME), COPY)
