"""What the planner knows of a side: a bounded, seeded sample, and a few exact totals."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from pyspark import SparkContext

from airflow_spatial_skew.arrow import row_bytes
from airflow_spatial_skew.geometry.compiled import Floats, Ints
from airflow_spatial_skew.geometry.encoding import naming_rows
from airflow_spatial_skew.join.preparing import collect
from airflow_spatial_skew.join.result import SAMPLE_STAGE
from airflow_spatial_skew.join.rows import Rows
from airflow_spatial_skew.join.spec import JoinSpec, Side
from airflow_spatial_skew.spark.meter import Counts, Meter
from airflow_spatial_skew.spark.shuffle import Pass, as_rdd
from airflow_spatial_skew.tables.keys import Hashes, as_text, has_null, hash_keys
from airflow_spatial_skew.tables.row_group_sample import Counted, are_alike, has_many_row_groups, sample_row_groups
from airflow_spatial_skew.tables.sources import FileSource, Source, Totals
from airflow_spatial_skew.tables.splits import Chunk

SAMPLE_ROWS = 100_000
MAX_SAMPLE_ROWS = 1_000_000
CHECKED_VERTICES = 1_000_000
"""How much of a side is checked for validity. Checking costs more than joining."""
SHAPES_PER_CHECK = 5_000
GIANT_VERTICES, VERTEX_BYTES = 1000, 16
POINT_WKB_BYTES = 40
"""Nothing larger than a point fits in this."""


class Drawn(NamedTuple):
    """The sample of one chunk."""

    seed: int
    columns: dict[str, Any]
    key_texts: list[pa.Array]
    checked: int = 0
    invalid: int = 0
    srids: frozenset[int] = frozenset()


Item = Drawn | Totals | Counted


@dataclass(frozen=True)
class Sample:
    """Row i stands for weights[i] rows. One that cannot match has a NaN box."""

    rows: int
    longest: int
    weights: Floats
    boxes: Floats
    vertices: Ints
    sizes: Floats
    """Bytes in memory."""
    parts: Ints
    hashes: Hashes
    key_texts: Sequence[pa.ChunkedArray] = ()
    checked: int = 0
    invalid: int = 0
    srids: frozenset[int] = frozenset()

    @cached_property
    def total_bytes(self) -> float:
        return float(self.weights @ self.sizes)

    @property
    def has_giants(self) -> bool:
        return self.longest >= GIANT_VERTICES * VERTEX_BYTES

    @cached_property
    def usable(self) -> Ints:
        return np.flatnonzero(~np.isnan(self.boxes[:, 0]))

    def key_text(self, row: int) -> list[str]:
        return [column[row].as_py() for column in self.key_texts]


def extent_of(samples: Sequence[Sample]) -> Floats:
    boxes = np.concatenate([sample.boxes[sample.usable] for sample in samples]).clip(-1e300, 1e300)
    return np.array([*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)]) if len(boxes) else np.zeros(4)


def compared_in(spec: JoinSpec, samples: Sequence[Sample]) -> str:
    """The CRS of the samples' boxes. Empty if neither a column nor a shape declares one."""
    declared = [side.geometry.compared_in or side.geometry.crs for side in spec.sides if side.geometry]
    return next(filter(None, [*declared, *(f"EPSG:{srid}" for each in samples for srid in each.srids)]), "")


def draw_samples(
    context: SparkContext, spec: JoinSpec, sources: Sequence[Source], size: int, slots: int, meter: Meter
) -> tuple[Sample, Sample]:
    # The seeds differ, or a self-join would draw every row together with itself.
    seeds = [2 * spec.options.seed + side.number for side in spec.sides]

    def draw(chosen: dict[int, Source]) -> list[Item]:
        passes, counted = list[Pass[Any]](), list[Item]()
        for number, source in chosen.items():
            side = replace(spec.sides[number], carried=())
            summarise = partial(_summarise, spec, side, seeds[number])
            if side.geometry and side.located_by == list(side.geometry.columns) and has_many_row_groups(source):
                passes.append(sample_row_groups(source, side.located_by, size, seeds[number], summarise, slots))
                continue
            tasks, totals = source.sample(side.located_by, size, seeds[number], summarise, slots)
            passes.append(tasks)
            counted += totals
        return [*counted, *collect(as_rdd(context, *passes).mapPartitions(meter.counting(SAMPLE_STAGE, _count_rows)))]

    found = draw(dict(enumerate(sources)))
    samples = []
    for side, source in zip(spec.sides, sources, strict=True):
        payload = source.row_bytes([name for name in side.carried if name not in side.located_by])
        items = [item for item in found if item.seed == seeds[side.number]]
        sample, counted = _assemble(items, payload), [item for item in items if isinstance(item, Counted)]
        if unread := {each.part for each in counted if not each.is_read}:
            assert isinstance(source, FileSource)
            usable = sample.usable
            if len(counted) == len(source.splits) and are_alike(sample.parts[usable], sample.boxes[usable, :2]):
                sample = _standing_for(counted, sample)
            else:
                rest = [split for split in source.splits if split.number in unread]
                rest_of = replace(source, splits=rest, known_rows=sum(split.rows for split in source.splits))
                sample = _assemble([*items, *draw({side.number: rest_of})], payload)
        if better := source.knowing(sample.rows):
            sample = _assemble(draw({side.number: better}), payload)
        samples.append(sample)
    return samples[0], samples[1]


def _standing_for(splits: Sequence[Counted], sample: Sample) -> Sample:
    """The sample of some splits as one of them all. Its rows are dealt to the splits by their sizes."""
    ends, weights = np.cumsum([each.rows for each in splits]), sample.weights
    weights = weights * ends[-1] / weights.sum()
    parts = np.array([each.part for each in splits])[np.searchsorted(ends, np.cumsum(weights) - weights / 2)]
    return replace(sample, rows=int(ends[-1]), weights=weights, parts=parts)


def _count_rows(items: Iterable[Item], counts: Counts) -> Iterator[Item]:
    for item in items:
        counts["rows_in"] += item.rows if isinstance(item, Totals) else 0
        yield item


def _summarise(spec: JoinSpec, side: Side, seed: int, chunk: Chunk, weights: Floats) -> Drawn:
    rows, count = Rows.read(spec, side, chunk), len(weights)
    columns = {
        "weights": weights,
        "boxes": rows.boxes.copy() if side.geometry else np.zeros((count, 4)),
        "vertices": rows.shapes.vertices if side.geometry else np.zeros(count, np.int32),
        "sizes": row_bytes(rows.table).astype(float),
        "parts": np.full(count, chunk.part),
        "hashes": hash_keys(rows.keys) if side.keys else np.zeros(count, np.uint64),
    }
    if side.keys:
        columns["boxes"][has_null(rows.keys)] = np.nan
    drawn = Drawn(seed, columns, [as_text(column) for column in rows.keys])
    if not side.geometry:
        return drawn
    # A chunk's share of the budget shrinks with the share of the table that is sampled.
    budget = 1 / weights.mean()
    vertices = rows.shapes.vertices
    checked = np.flatnonzero(vertices)[: max(int(SHAPES_PER_CHECK * budget), 1)]
    checked = checked[np.cumsum(vertices[checked]) <= max(CHECKED_VERTICES * budget, 1000)]
    with naming_rows(side.geometry, chunk.describe), np.errstate(invalid="ignore"):
        objects = rows.shapes.geos(checked[rows.shapes.kinds[checked] > 0])
        invalid, srids = ~shapely.is_valid(objects), frozenset(shapely.get_srid(objects).tolist()) - {0}
    return drawn._replace(checked=len(objects), invalid=int(invalid.sum()), srids=srids)


def _assemble(items: Sequence[Item], payload_bytes: float) -> Sample:
    drawn = [item for item in items if isinstance(item, Drawn)]
    totals = [item for item in items if isinstance(item, Totals)]
    empty = {"weights": np.empty(0), "boxes": np.empty((0, 4)), "vertices": np.empty(0, int), "sizes": np.empty(0)}
    empty |= {"parts": np.empty(0, int), "hashes": np.empty(0, np.uint64)}
    columns: dict[str, Any] = {
        name: np.concatenate([empty[name], *(part.columns[name] for part in drawn)]) for name in empty
    }
    columns["sizes"] += payload_bytes
    return Sample(
        rows=sum(part.rows for part in totals),
        longest=max((part.longest for part in totals), default=0),
        key_texts=[pa.chunked_array(parts) for parts in zip(*(part.key_texts for part in drawn), strict=True)],
        checked=sum(part.checked for part in drawn),
        invalid=sum(part.invalid for part in drawn),
        srids=frozenset().union(*(part.srids for part in drawn)),
        **columns,
    )
