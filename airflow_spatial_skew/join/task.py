"""One task of the join stage, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pyarrow as pa
import shapely
from pyspark import Broadcast

from airflow_spatial_skew.arrow import row_bytes, runs_within
from airflow_spatial_skew.geometry.compiled import Ints
from airflow_spatial_skew.geometry.index import PLANE, BoxIndex, z_order
from airflow_spatial_skew.geometry.predicates import Relation
from airflow_spatial_skew.geometry.thinning import THINNED_VERTICES
from airflow_spatial_skew.join.events import Events
from airflow_spatial_skew.join.kernel import candidates, first_matches, matches
from airflow_spatial_skew.join.rows import COPY, HOME, ID, SOLE, Rows, with_roles
from airflow_spatial_skew.join.spec import JoinSpec
from airflow_spatial_skew.join.strategies.pieces import Plan
from airflow_spatial_skew.join.strategies.router import BlockHeader
from airflow_spatial_skew.join.strategies.tiles import equal_grid
from airflow_spatial_skew.spark.meter import Counts, loading_seconds, setting_up
from airflow_spatial_skew.spark.shuffle import Block, receive, task_number, unpack
from airflow_spatial_skew.spark.worker import hasten_later_tasks
from airflow_spatial_skew.tables.splits import Chunk

BLOCK_BYTES = 128 << 20
"""The most of a piece's smaller side that is decoded at once."""


class Shared:
    """Rows that every task needs. A worker decodes and indexes them once, for all the tasks that it runs."""

    def __init__(self, blocks: Sequence[tuple[int, Block]]) -> None:
        self._blocks = blocks
        self._rows: list[Rows | None] | None = None

    def rows(self, spec: JoinSpec) -> list[Rows | None]:
        if self._rows is None:
            tables = [[unpack(block) for side, block in self._blocks if side == number] for number in (0, 1)]
            self._rows = [
                Rows(spec, side, pa.concat_tables(parts).combine_chunks()) if parts else None
                for side, parts in zip(spec.sides, tables, strict=True)
            ]
            self._blocks = ()
            for rows in self._rows:
                if rows and rows.side.geometry:
                    rows.build_indexes()
        return self._rows


@dataclass(frozen=True)
class JoinStage:
    events: Events
    tasks: int
    shared: "Broadcast[Shared] | None"
    task_type: "type[Task]"
    block_bytes: int = field(default_factory=lambda: BLOCK_BYTES)

    def set_up(self, counts: Counts) -> list[Rows | None]:
        """The shared rows of each side. Only a worker's first call takes time."""
        with setting_up(counts):
            warm_up()
            return self.shared.value.rows(self.events.spec) if self.shared else [None, None]

    def join_pieces(
        self, plan: Plan, blocks: Iterable[tuple[BlockHeader, Block]], counts: Counts
    ) -> Iterator[pa.Table]:
        number = task_number()
        if number == plan.tasks:  # The partition that carried the giants to the driver.
            return
        task, pieces = self.task_type(self, counts), range(*plan.task_starts[number : number + 2])
        sides: list[list[list[pa.Table]]] = [[[], []] for _ in pieces]
        for header, table in receive(blocks):
            assert header.sizes is not None
            counts["bytes_in"] += table.nbytes
            ends = np.cumsum(header.sizes)
            for at in np.flatnonzero(header.sizes):
                sides[at][header.side].append(table.slice(ends[at] - header.sizes[at], header.sizes[at]))
        for piece, tables in zip(pieces, sides, strict=True):
            cell, shared = plan.piece_cells[piece], list(task.shared)
            if cell == plan.idle_cell:
                yield from (event for side in (0, 1) for event in task.stream(task.chunks(side, tables[side]), []))
                continue
            # A broadcast shape joins in the first salt bucket only, or its pairs would repeat.
            if plan.piece_salts[piece]:
                shared[plan.spread[cell]] = None
            yield from task.join_piece(tables, shared, plan.tile_of(piece))
        yield from task.shared_markers()

    def join_stream(self, side: int, chunks: Iterator[Chunk], counts: Counts) -> Iterator[pa.Table]:
        """Join rows straight from their source to a side that is shared whole."""
        task, spec = self.task_type(self, counts), self.events.spec

        def read(chunk: Chunk) -> Rows:
            rows = Rows.read(spec, spec.sides[side], chunk)
            return task.admit(rows.extended(with_roles(rows.side, rows.table, chunk.ids, SOLE)))

        yield from task.stream(map(read, chunks), list(filter(None, [task.shared[1 - side]])))
        yield from task.shared_markers()


class Task:
    """It finds the pairs for which the predicate holds."""

    def __init__(self, stage: JoinStage, counts: Counts) -> None:
        self.stage, self.events, self.spec, self.counts = stage, stage.events, stage.events.spec, counts
        counts.update({"rows_in": 0, "rows_out": 0, "bytes_in": 0})
        self.shared = stage.set_up(counts)
        self.numbered = [len(rows or ()) for rows in self.shared]

    def admit(self, rows: Rows) -> Rows:
        """Number the rows, and count them in."""
        first, side = self.numbered[rows.side.number], rows.side.number
        self.numbered[side] += len(rows)
        self.counts["rows_in"] += len(rows)
        self.counts["vertices"] += len(rows.shapes.xy) if rows.side.geometry else 0
        return rows.extended(rows.table, first)

    def chunks(self, side: int, tables: list[pa.Table]) -> Iterator[Rows]:
        for table in in_chunks(tables, self.stage.block_bytes // 4):
            yield self.admit(Rows(self.spec, self.spec.sides[side], table.combine_chunks()))

    def join_piece(
        self, tables: list[list[pa.Table]], shared: list[Rows | None], tile: tuple[float, ...]
    ) -> Iterator[pa.Table]:
        sizes = [sum(table.nbytes for table in side) for side in tables]
        build = int(sizes[1] <= sizes[0])
        probe = 1 - build
        if sizes[build] > self.stage.block_bytes:
            yield from self._join_in_blocks(build, tables, shared, tile)
            return
        rows = [self.admit(Rows(self.spec, self.spec.sides[build], table)) for table in in_chunks(tables[build], None)]
        others = [*rows, *filter(None, [shared[build]])]
        yield from self.stream(self.chunks(probe, tables[probe]), others, tile)
        yield from self._finish(others, rows, shared[probe], tile)

    def _finish(
        self, others: list[Rows], own: list[Rows], giants: Rows | None, tile: tuple[float, ...]
    ) -> Iterator[pa.Table]:
        for rows in others if giants else ():
            assert giants is not None
            yield from self._pairs(giants, rows, tile)
        for rows in own:
            yield from self.events.row_markers(rows)

    def _join_in_blocks(
        self, build: int, tables: list[list[pa.Table]], shared: list[Rows | None], tile: tuple[float, ...]
    ) -> Iterator[pa.Table]:
        """For a piece that the sample underestimated: cut its smaller side again, into compact blocks."""
        probe, side = 1 - build, self.spec.sides[build]
        giants = list(filter(None, [shared[build]]))
        # Only the tables are kept, which are mapped from disk, so that each block starts with nothing decoded.
        views = in_chunks(tables[probe], self.stage.block_bytes // 4)
        chunks = [replace(self.admit(Rows(self.spec, self.spec.sides[probe], table))) for table in views]
        parts = list(in_chunks(tables[build], self.stage.block_bytes // 4))
        order: Ints = np.arange(sum(map(len, parts)))
        if side.geometry:
            order = z_order(np.nan_to_num(np.concatenate([Rows(self.spec, side, part).boxes for part in parts])))
        starts = np.cumsum([0, *map(len, parts)])
        for run in runs_within(np.concatenate([row_bytes(part) for part in parts])[order], self.stage.block_bytes):
            chosen = np.sort(order[run])
            taken = zip(parts, starts, np.split(chosen, np.searchsorted(chosen, starts[1:-1])), strict=False)
            table = pa.concat_tables([part.take(rows - start) for part, start, rows in taken])
            block = self.admit(Rows(self.spec, side, table.combine_chunks()))
            for chunk in chunks:
                yield from self._pairs(_loaded(chunk), block, tile)
            yield from self._finish([block], [block], shared[probe], tile)
        yield from self.stream(map(_loaded, chunks), giants, tile)
        yield from self._finish(giants, [], shared[probe], tile)

    def stream(self, chunks: Iterable[Rows], others: list[Rows], tile: tuple[float, ...] = PLANE) -> Iterator[pa.Table]:
        for rows in chunks:
            for other in others:
                yield from self._pairs(rows, other, tile)
            yield from self.events.row_markers(rows)

    def shared_markers(self) -> Iterator[pa.Table]:
        for rows in filter(None, self.shared):
            if rows.side.preserved:
                at_home = rows.table[ID].to_numpy() % self.stage.tasks == task_number()
                yield from self.events.row_markers(rows, np.where(at_home, HOME, COPY))

    def _pairs(self, one: Rows, other: Rows, tile: tuple[float, ...]) -> Iterator[pa.Table]:
        left, right = (other, one) if one.side.number else (one, other)
        needs_all = self.spec.writes_pairs or self.spec.options.condition
        is_matched = np.zeros(0 if needs_all else len(left), bool)
        for pairs in candidates(left, right, tile):
            found = matches(left, right, pairs) if needs_all else first_matches(left, right, pairs, is_matched)
            self.counts["candidates"] += len(pairs[0])
            self.counts["rows_out"] += len(found[0])
            if len(found[0]):
                yield from self.events.pairs(left, right, found)
                if not needs_all and is_matched.all():
                    return


def _loaded(rows: Rows) -> Rows:
    return replace(rows, table=rows.table.combine_chunks())


def in_chunks(tables: list[pa.Table], limit: int | None) -> Iterator[pa.Table]:
    """Without a limit, one contiguous table. With one, views of about that size."""
    if not tables:
        return
    table = pa.concat_tables(tables)
    if limit is None or table.nbytes <= limit:
        yield table.combine_chunks()
        return
    sizes = np.concatenate([row_bytes(part) for part in tables])
    yield from (table[run] for run in runs_within(sizes, limit))


def load_worker() -> None:
    """Before a worker's first task, whose time then includes no loading."""
    warm_up()
    hasten_later_tasks()
    loading_seconds()


@cache
def warm_up() -> None:
    """Load the compiled loops, or compile them on a new machine, so that no task's time includes it."""
    relation = Relation("touches")
    shapes = relation.read(
        pa.array([shapely.Point(0, 0).buffer(1, THINNED_VERTICES // 4).wkb, shapely.Point(0, 0).wkb])
    )
    equal_grid(shapes.boxes[0], 2).reached_by(shapes.boxes)
    for lefts, rights in BoxIndex(shapes.boxes).overlaps(BoxIndex(shapes.boxes)):
        relation.holds(shapes, lefts, shapes, rights)
        relation.holds(point := relation.read(shapes.wkb[1:]), lefts * 0, point, rights * 0)
