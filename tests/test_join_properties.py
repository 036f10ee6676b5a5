"""Random joins against a nested loop. Shapes lie on a coarse lattice, so edges and corners fall on tile cuts."""

from collections import Counter
from typing import get_args

import numpy as np
import pyarrow as pa
import pytest
import shapely
from support import THROUGH_SPARK, nested_loop, shapes_table

from airflow_spatial_skew.geometry.index import BoxIndex
from airflow_spatial_skew.geometry.predicates import Relation
from airflow_spatial_skew.geometry.sieve import MEET, sift
from airflow_spatial_skew.model.join import How, Predicate

PREDICATES, HOWS = get_args(Predicate), get_args(How)


def lattice_shape(rng, size=12):
    x, y = rng.integers(0, size, 2)
    corners = np.array([x, y]) + rng.integers(-3, 4, (5, 2))
    width, height = rng.integers(1, 6, 2)
    makers = [
        lambda: shapely.Point(x, y),
        lambda: shapely.Point(x / 2, y / 2),
        lambda: shapely.Point(3, 3),
        lambda: shapely.box(x, y, x + width, y + height),
        lambda: shapely.LineString(corners[: rng.integers(2, 5)]),
        lambda: shapely.Polygon(corners[:3]),
        lambda: shapely.MultiPoint(corners[:3]),
        lambda: shapely.MultiLineString([corners[:2], corners[2:]]),
        lambda: shapely.box(x, y, x + 5, y + 5) - shapely.box(x + 1, y + 1, x + 4, y + 4),
        lambda: shapely.box(x, y, x + 1, y + 1) | shapely.box(x + 2, y + 1, x + 4, y + 3),
        lambda: shapely.segmentize(shapely.box(x, y, x + width, y + height), 0.0625),
        lambda: shapely.Point(x, y).buffer(width, quad_segs=300),
        lambda: shapely.GeometryCollection([shapely.Point(x - 1, y), shapely.box(x, y, x + 2, y + 1)]),
        lambda: [None, shapely.Point(), shapely.Polygon()][x % 3],
    ]
    shape = makers[rng.integers(len(makers))]()
    return shape if shape is None or shape.is_valid else lattice_shape(rng, size)


@pytest.mark.parametrize("predicate", PREDICATES)
@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_agrees_with_geos_on_every_pair(predicate, seed):
    rng = np.random.default_rng([seed, PREDICATES.index(predicate)])
    left, right = ([lattice_shape(rng) for _ in range(120)] for _ in range(2))
    distance = [0, 1, 2.5][seed] if predicate == "dwithin" else 0
    relation = Relation(predicate, distance)
    one, other = (relation.read(shapes_table(side)["geom"]) for side in (left, right))
    found = Counter()
    for lefts, rights in BoxIndex(relation.boxes(one, False)).overlaps(BoxIndex(relation.boxes(other, True))):
        holds = relation.holds(one, lefts, other, rights)
        found.update(zip(lefts[holds].tolist(), rights[holds].tolist(), strict=True))
    assert found == nested_loop(left, right, predicate, distance=distance)


def test_shapes_that_share_a_vertex_meet_without_geos():
    squares = [shapely.box(x / 7, y / 7, (x + 1) / 7, (y + 1) / 7) for x in range(5) for y in range(5)]
    shapes = Relation("intersects").read(shapes_table(squares)["geom"])
    [(lefts, rights)] = BoxIndex(shapes.boxes).overlaps(BoxIndex(shapes.boxes))
    assert Counter(zip(lefts.tolist(), rights.tolist(), strict=True)) == nested_loop(squares, squares)
    assert set(sift(shapes.edges, lefts, shapes.edges, rights, 0.0)) == {MEET}


@pytest.mark.parametrize("seed", range(6))
def test_points_fare_in_a_large_area_as_geos_says(seed):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.integers(0, 64, (40, 2))), rng.integers(1, 9, 40))
    tangle = shapely.Polygon(np.cumsum(rng.integers(-2, 3, (900, 2)), axis=0) + 32)
    areas = [
        shapely.union_all(discs),
        shapely.MultiPolygon(discs),
        shapely.union_all(discs).envelope - discs[0],
        tangle,
    ]
    areas = shapely.segmentize(areas[:3], 0.5).tolist() + areas[3:]
    points = shapely.points(rng.integers(-40, 300, (20_000, 2)) / 4)
    relation = Relation("intersects")
    one, other = (relation.read(shapes_table(list(side))["geom"]) for side in (points, areas))
    assert other.edges.grid_sides.all()
    found = np.zeros((len(areas), len(points)), bool)
    for lefts, rights in BoxIndex(one.boxes).overlaps(BoxIndex(other.boxes)):
        found[rights, lefts] = relation.holds(one, lefts, other, rights)
    shapely.prepare(areas)
    shapely.intersects_xy(areas, shapely.bounds(areas)[:, :2])  # An invalid area's first test follows another rule.
    assert (found == [shapely.intersects(area, points) for area in areas]).all()


@pytest.mark.parametrize("seed", range(48))
def test_any_join_gives_the_nested_loops_rows(bench, seed):
    rng = np.random.default_rng(seed)
    left, right = ([lattice_shape(rng) for _ in range(rng.integers(20, 90))] for _ in range(2))
    keys = [[[None, 0, 0, 0, 1, 2][at] for at in rng.integers(0, 6, len(side))] for side in (left, right)]
    how, strategy = HOWS[seed % 6], ["partitioned", "salted", "partitioned", "broadcast"][seed // 6 % 4]
    keyed, conditional = strategy == "salted" or rng.random() < 0.25, rng.random() < 0.4
    predicate = None if strategy != "partitioned" and keyed and rng.random() < 0.4 else PREDICATES[seed % 10]
    options = {"how": how, "strategy": strategy, "predicate": predicate, "partitions": int(rng.choice([1, 3, 8]))}
    distance = float(rng.choice([0, 1, 2.5]))
    if predicate == "dwithin":
        options |= {"distance": distance, "distance_unit": "crs"}
    if conditional:  # The first is tested in Arrow, and the second by Spark.
        options["condition"] = "l.id <= r.id" if rng.random() < 0.5 else "sign(l.id - r.id) < 1"

    def also(i, j):
        return (not keyed or (keys[0][i] is not None and keys[0][i] == keys[1][j])) and (not conditional or i <= j)

    names = [
        bench.put(shapes_table(side, k=pa.array(k, pa.int32())), files=2)
        for side, k in zip((left, right), keys, strict=True)
    ]
    job = {"conf": THROUGH_SPARK} if seed % 7 == 0 else None
    found = bench.pairs(*names, job=job, on=["k"] if keyed else [], **options)
    assert found == nested_loop(left, right, predicate, how, distance, also)
