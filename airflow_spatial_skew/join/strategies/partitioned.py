"""Tiles of equal cost, with piles salted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from airflow_spatial_skew.geometry.compiled import Floats
from airflow_spatial_skew.geometry.index import Pairs
from airflow_spatial_skew.join.coarse_map import CoarseMap
from airflow_spatial_skew.join.cost import Estimate
from airflow_spatial_skew.join.result import PlanRecord
from airflow_spatial_skew.join.rows import Rows
from airflow_spatial_skew.join.sample import POINT_WKB_BYTES, Sample, extent_of
from airflow_spatial_skew.join.spec import JoinSpec, Side
from airflow_spatial_skew.join.strategies.base import Decision, HotKeys
from airflow_spatial_skew.join.strategies.hot_spots import with_peaks
from airflow_spatial_skew.join.strategies.shuffled import MIN_HOT_SAMPLE, PIECES_PER_TASK, Loads, Shuffled
from airflow_spatial_skew.join.strategies.tiles import Tiles, by_cost, equal_grid
from airflow_spatial_skew.tables.keys import has_null

TOLERATED_REPLICATION = 1.5
SHARED_PILE_ROWS = 1000
"""A task's share of a pile must be this large to be worth a piece."""


@dataclass(frozen=True)
class Partitioned(Shuffled):
    tiles: Tiles
    has_extent: tuple[bool, ...]
    """For each side, whether its boxes are more than points, and so can reach several tiles."""
    coarse_maps: Mapping[int, CoarseMap]

    def cells_of(self, rows: Rows) -> Iterator[Pairs]:
        yield tiles_reached(self.tiles, rows, self.coarse_maps.get(rows.side.number))

    def may_copy(self, side: Side) -> bool:
        return self.has_extent[side.number] or super().may_copy(side)


def tiles_reached(tiles: Tiles, rows: Rows, coarse_map: CoarseMap | None = None) -> Pairs:
    boxes = np.where(has_null(rows.keys)[:, None], np.nan, rows.boxes) if rows.keys else rows.boxes
    wrapped, other_boxes = rows.wrapped
    if coarse_map:
        is_kept = coarse_map.meets(boxes)
        is_kept[wrapped] |= coarse_map.meets(other_boxes)
        boxes = np.where(is_kept[:, None], boxes, np.nan)
    found = tiles.reached_by(boxes)
    if not wrapped.size:
        return found
    again, more = tiles.reached_by(np.where(np.isnan(boxes[wrapped]), np.nan, other_boxes))
    codes = [each.astype(np.int64) << 32 | cells for each, cells in (found, (wrapped[again], more))]
    merged = np.union1d(*codes)
    return merged >> 32, merged & 0xFFFFFFFF


def plan(spec: JoinSpec, estimate: Estimate, record: PlanRecord, _: HotKeys | None) -> Decision:
    options, samples, tasks = spec.options, estimate.samples, record.tasks
    boxes = np.concatenate([sample.boxes[sample.usable] for sample in samples]).clip(-1e300, 1e300)
    extent, corners = extent_of(samples), estimate.pair_corners
    points = np.concatenate([boxes[:, :2], corners])
    costs = np.concatenate([*(estimate.row_costs[side][samples[side].usable] for side in (0, 1)), estimate.pair_costs])
    for pieces in (PIECES_PER_TASK, 2):  # Wide shapes reach many tiles, and then fewer tiles are cheaper.
        target = costs.sum() / tasks / pieces
        tiles = equal_grid(extent, tasks) if options.grid == "equalgrid" else by_cost(points, costs, target)
        routed = [tiles.reached_by(sample.boxes) for sample in samples]
        loads = Loads.of(estimate, len(tiles), routed, tiles.holding(corners))
        if loads.costs.sum() <= TOLERATED_REPLICATION * costs.sum():
            break
    holders = tiles.holding(points)
    undivided = np.bincount(holders, costs, len(tiles)) > target
    # A pile's cost hangs on the few shapes over it, which a sample can miss. Shared by all tasks, any cost is even.
    is_shared = loads.rows.max(axis=0) >= tasks * np.maximum(loads.rows.min(axis=0), SHARED_PILE_ROWS)
    buckets = np.where(is_shared, tasks, loads.buckets(tasks))
    packed = loads.plan(tiles.extents, np.where(undivided & (options.grid != "equalgrid"), buckets, 1), tasks)
    piles = piles_in(tiles, samples, loads.rows.max(axis=0))
    shown = tiles.within(extent)
    described = [loads.describe(packed, at, extent=tuple(shown[at]), pile=piles.get(at)) for at in range(len(tiles))]
    described = with_peaks(described, points, costs, holders)
    has_extent = tuple(_has_extent(side, samples[side.number]) for side in spec.sides)
    has_giants = samples[0].has_giants, samples[1].has_giants
    strategy = Partitioned(packed, has_giants, tiles, has_extent, estimate.coarse_maps)
    return Decision(strategy, record.model_copy(update={"tiles": described, "estimated_ratio": packed.ratio}))


def _has_extent(side: Side, sample: Sample) -> bool:
    assert side.geometry is not None
    only_points = len(side.geometry.columns) == 2 or (side.geometry.is_wkb and sample.longest <= POINT_WKB_BYTES)
    return not only_points or side.reach is not None


def piles_in(tiles: Tiles, samples: tuple[Sample, Sample], rows: Floats) -> dict[int, tuple[float, float]]:
    """The tiles that have most of their rows at one coordinate."""
    piles = {}
    for sample in samples:
        points = sample.usable[sample.vertices[sample.usable] == 1]
        centres = sample.boxes[points, :2] / 2 + sample.boxes[points, 2:] / 2
        places, first, counts = np.unique(centres.view(complex), return_index=True, return_counts=True)
        for at in np.flatnonzero(counts >= MIN_HOT_SAMPLE):
            tile = int(tiles.holding(centres[first[at]][None])[0])
            if counts[at] * sample.weights[points[first[at]]] > rows[tile] / 2:
                piles[tile] = (round(float(places[at].real), 2), round(float(places[at].imag), 2))
    return piles
