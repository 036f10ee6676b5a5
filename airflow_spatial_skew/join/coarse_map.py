"""Where the smaller side has shapes, so that the larger side's other rows are not shuffled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pyspark import SparkContext

from airflow_spatial_skew.geometry.compiled import Flags, Floats, Ints
from airflow_spatial_skew.join.cost import Estimate
from airflow_spatial_skew.join.preparing import collect
from airflow_spatial_skew.join.result import SAMPLE_STAGE
from airflow_spatial_skew.join.rows import Rows
from airflow_spatial_skew.join.spec import JoinSpec
from airflow_spatial_skew.spark.meter import Counts, Meter
from airflow_spatial_skew.spark.shuffle import as_rdd
from airflow_spatial_skew.tables.sources import TASK_BYTES, Source
from airflow_spatial_skew.tables.splits import Chunk

SQUARES = 1024
"""Along each axis."""
SMALLEST_BYTES, TIMES_LARGER, MOST_KEPT = 64 << 20, 3, 0.4
"""The map costs a pass over the smaller side, which only a much larger side that loses most rows earns back."""
MOST_TASKS = 1000


@dataclass(frozen=True)
class CoarseMap:
    cuts: Floats
    """For x and for y. They are closest where the larger side is densest."""
    marks: NDArray[np.uint8]
    """One bit for each square."""

    @classmethod
    def of(cls, cuts: Floats, boxes: Floats) -> "CoarseMap":
        west, south, east, north = _spans(cuts, boxes[~np.isnan(boxes[:, 0])])
        size = SQUARES + 1

        def counts(*corners: tuple[Ints, Ints]) -> Ints:
            return np.bincount(np.concatenate([x * size + y for x, y in corners]), minlength=size * size)

        steps = counts((west, south), (east, north)) - counts((west, north), (east, south))
        return cls(cuts, np.packbits(steps.reshape(size, size).cumsum(0).cumsum(1)[:-1, :-1] > 0))

    @cached_property
    def _marks_before(self) -> Ints:
        marked = np.unpackbits(self.marks).reshape(SQUARES, SQUARES)
        return np.pad(marked, (1, 0)).cumsum(0, np.int32).cumsum(1, np.int32)

    def meets(self, boxes: Floats) -> Flags:
        """True for every box that overlaps a marked one, and for some near it."""
        (west, south, east, north), before = _spans(self.cuts, boxes), self._marks_before
        return np.asarray(before[east, north] - before[west, north] - before[east, south] + before[west, south] > 0)


def _spans(cuts: Floats, boxes: Floats) -> list[Ints]:
    """The first square that each box reaches on each axis, and the one after the last."""
    return [np.searchsorted(cuts[side % 2], boxes[:, side]) + (side > 1) for side in range(4)]


def with_coarse_map(
    context: SparkContext, spec: JoinSpec, sources: Sequence[Source], estimate: Estimate, slots: int, meter: Meter
) -> Estimate:
    """If it pays, the estimate gets a map, and the sampled rows that lie off the map lose their boxes."""
    side, other = spec.sides[1 - estimate.build_side], replace(spec.sides[estimate.build_side], carried=())
    large, small = (estimate.samples[each.number] for each in (side, other))
    is_dropped = not side.preserved or spec.options.how == "semi"
    is_larger = large.total_bytes >= max(SMALLEST_BYTES, TIMES_LARGER * small.total_bytes)
    if spec.ranking or not (is_dropped and is_larger and large.usable.size):
        return estimate
    corners = large.boxes[large.usable, :2]
    cuts = np.quantile(corners, np.arange(1, SQUARES) / SQUARES, axis=0, method="lower").T.copy()
    if np.average(CoarseMap.of(cuts, small.boxes).meets(large.boxes), weights=large.weights) > MOST_KEPT:
        return estimate

    def mark(chunks: Iterator[Chunk], counts: Counts) -> Iterator[NDArray[np.uint8]]:
        marks = np.zeros(SQUARES * SQUARES // 8, np.uint8)
        for rows in (Rows.read(spec, other, chunk) for chunk in chunks):
            counts["rows_in"] += len(rows)
            marks |= CoarseMap.of(cuts, np.concatenate([rows.boxes, rows.wrapped[1]])).marks
        yield marks

    tasks = int(min(max(slots, small.total_bytes // TASK_BYTES), MOST_TASKS))
    marking = sources[other.number].map(other.located_by, meter.counting(SAMPLE_STAGE, mark), tasks)
    found = CoarseMap(cuts, np.bitwise_or.reduce(collect(as_rdd(context, marking))))
    is_kept = replace(found).meets(large.boxes)  # A copy, since the map is sent to tasks without its sums.
    samples = list(estimate.samples)
    samples[side.number] = replace(large, boxes=np.where(is_kept[:, None], large.boxes, np.nan))
    return replace(estimate, samples=(samples[0], samples[1]), coarse_maps={side.number: found})
