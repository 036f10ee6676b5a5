"""What a join will cost, and where, as far as the samples show. Costs are nanoseconds on one core."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from airflow_spatial_skew.geometry.compiled import Floats, Ints
from airflow_spatial_skew.geometry.index import BoxIndex, Pairs
from airflow_spatial_skew.geometry.sieve import BANDED_VERTICES
from airflow_spatial_skew.join.sample import Sample
from airflow_spatial_skew.join.spec import JoinSpec
from airflow_spatial_skew.tables.keys import equal_pairs

if TYPE_CHECKING:
    from airflow_spatial_skew.join.coarse_map import CoarseMap

ROW_COST, VERTEX_COST, BYTE_COST = 60, 10, 0.5
PAIR_COST, EDGE_COST, OUTPUT_BYTE_COST, GEOS_COST = 30, 1.5, 3, 3000
MAX_PAIRS = 300_000


@dataclass(frozen=True)
class Estimate:
    samples: tuple[Sample, Sample]
    row_costs: tuple[Floats, Floats]
    pairs: Pairs
    """Sampled rows whose boxes and keys agree."""
    pair_weights: Floats
    pair_costs: Floats
    spreads_left: bool = False
    """Whether work is shared only by dividing the left rows, as when each of them makes a search."""
    coarse_maps: "Mapping[int, CoarseMap]" = field(default_factory=dict)
    """By side: where its rows can match at all."""

    @property
    def candidates(self) -> int:
        return round(float(self.pair_weights.sum()))

    @property
    def build_side(self) -> int:
        """The one to broadcast."""
        return int(self.spreads_left or self.samples[1].total_bytes <= self.samples[0].total_bytes)

    @property
    def total(self) -> float:
        return float(self.pair_costs.sum() + sum(costs.sum() for costs in self.row_costs))

    @property
    def pair_corners(self) -> Floats:
        """The point that decides which tile owns each pair."""
        return np.maximum(self.samples[0].boxes[self.pairs[0], :2], self.samples[1].boxes[self.pairs[1], :2])

    def costs_with_pairs(self, side: int) -> Floats:
        """For each sampled row of the side, its own cost and that of its pairs."""
        return self.row_costs[side] + np.bincount(self.pairs[side], self.pair_costs, len(self.row_costs[side]))


def estimate(spec: JoinSpec, samples: tuple[Sample, Sample]) -> Estimate:
    left, right = samples
    (lefts, rights), boost = sampled_pairs(spec, samples)
    weights = left.weights[lefts] * right.weights[rights] * boost
    few, many = np.sort([left.vertices[lefts], right.vertices[rights]], axis=0)
    each = PAIR_COST + EDGE_COST * few * np.minimum(many, BANDED_VERTICES)
    if spec.options.spatial_predicate not in ("intersects", "dwithin"):
        each += GEOS_COST * (few > 1)
    if spec.writes_pairs:
        each += OUTPUT_BYTE_COST * 8 * len(spec.joined)
    return Estimate(samples, (row_costs(left), row_costs(right)), (lefts, rights), weights, weights * each)


def row_costs(sample: Sample) -> Floats:
    return sample.weights * (ROW_COST + VERTEX_COST * sample.vertices + BYTE_COST * sample.sizes)


def sampled_pairs(spec: JoinSpec, samples: tuple[Sample, Sample]) -> tuple[Pairs, float]:
    """Where the samples have too many pairs, fewer rows of the larger table are paired, and each counts for more."""
    larger = int(samples[1].rows > samples[0].rows)
    rows = [sample.usable for sample in samples]
    rows[larger] = np.random.default_rng(spec.options.seed).permutation(rows[larger])
    available = len(rows[larger])
    while True:
        hashes = [sample.hashes[chosen] for sample, chosen in zip(samples, rows, strict=True)]
        groups = np.split(np.unique(np.concatenate(hashes), return_inverse=True)[1], [len(hashes[0])])
        if spec.options.spatial_predicate:
            keyed = groups if spec.options.on else [None, None]
            one, other = (BoxIndex(samples[side].boxes[rows[side]], keyed[side]) for side in (0, 1))
            batches = one.overlaps(other)
        else:
            batches = equal_pairs(*groups)
        found: list[Ints] = [np.empty((2, 0), int)]
        for pairs in batches:
            found.append(np.array(pairs))
            if sum(batch.shape[1] for batch in found) > MAX_PAIRS and len(rows[larger]) > 16:
                break
        else:
            lefts, rights = np.concatenate(found, axis=1)
            return (rows[0][lefts], rows[1][rights]), available / max(len(rows[larger]), 1)
        rows[larger] = rows[larger][: len(rows[larger]) // 4]
