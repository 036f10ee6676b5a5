"""What cannot match is not opened, and pairs that the output does not list are not all found."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from layouts import lay_out
from support import great_circle_meters, nested_loop, shapes_table

from airflow_spatial_skew import spatial_join
from airflow_spatial_skew.join import coarse_map, piles, skipping
from airflow_spatial_skew.tables import row_group_sample
from airflow_spatial_skew.tables.bounds import ANYWHERE, row_group_boxes

RNG = np.random.default_rng(3)
CENTRES = np.array([(x, y) for x in (-179.99, -100, 0, 60, 120, 179.99) for y in (-40, 10, 50)])
PLACES = np.repeat(CENTRES, 60, axis=0) + RNG.uniform(-0.009, 0.009, (60 * len(CENTRES), 2))
POINTS = shapely.points(PLACES)
NEAR = [shapely.box(-100.005, 9.995, -99, 11), shapely.Point(179.9999, 50), None]


@pytest.fixture(autouse=True)
def for_small_tables_too(monkeypatch):
    monkeypatch.setattr(skipping, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(piles, "FEWEST_PAIRS", 0)
    monkeypatch.setattr(coarse_map, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(row_group_sample, "FEWEST_ROWS", 0)


def share_opened(side):
    return side.opened_bytes / side.stored_bytes


def test_a_laid_out_side_is_opened_only_where_the_other_can_reach(bench):
    world, near = bench.shapes(POINTS), bench.shapes(NEAR)
    lay_out(bench, world, 60)

    def within_meters(i, j):
        return i == 1 and great_circle_meters(NEAR[1], POINTS[j]) <= 1500

    for left, options, expected in (
        (near, {"how": "left"}, nested_loop(NEAR, POINTS, how="left")),
        (
            near,
            {"predicate": "dwithin", "distance": 45, "distance_unit": "crs"},
            nested_loop(NEAR, POINTS, "dwithin", distance=45),
        ),
        (
            near,
            {"predicate": "dwithin", "distance": 1500, "distance_unit": "meters", "left_where": "id = 1"},
            nested_loop(NEAR, POINTS, None, also=within_meters),
        ),
    ):
        result = bench.join(left, world, columns="id,id_right", mode="append", **options)
        assert bench.rows(result.subject) == expected
        assert share_opened(result.right) < 0.5
    assert {np.sign(PLACES[j, 0]) for _, j in expected} == {-1, 1}

    kept = bench.join(near, world, columns="id,id_right", how="right")
    assert (share_opened(kept.right), bench.rows(kept.subject)) == (1, nested_loop(NEAR, POINTS, how="right"))
    frames = (bench.spark.table(f"embedded.{name}") for name in (world, near))
    assert Counter(map(tuple, spatial_join(*frames, columns=["id", "id_right"]).collect())) == nested_loop(POINTS, NEAR)


def with_covering(table, boxes):
    sides = ("xmin", "ymin", "xmax", "ymax")
    covering = {"bbox": {side: ["bbox", side] for side in sides}}
    geo = {"primary_column": "geom", "columns": {"geom": {"encoding": "WKB", "crs": None, "covering": covering}}}
    box = pa.StructArray.from_arrays(list(np.asarray(boxes, np.float32).T), sides)
    return table.append_column("bbox", box).replace_schema_metadata({"geo": json.dumps(geo)})


@pytest.mark.parametrize("statistics", ["iceberg x,y", "parquet x,y", "covering", "geometry type"])
def test_statistics_spare_the_files_and_row_groups_that_lie_elsewhere(bench, tmp_path, statistics):
    rows, name = shapes_table(POINTS, x=PLACES[:, 0], y=PLACES[:, 1]), str(tmp_path / "points.parquet")
    if statistics == "covering":
        rows = with_covering(rows, shapely.bounds(POINTS))
    if statistics == "geometry type":
        import geoarrow.pyarrow as ga

        rows = rows.set_column(1, "geom", ga.wkb().wrap_array(rows["geom"]))
    pq.write_table(rows, name, row_group_size=60)
    name = bench.put(rows, files=9) if statistics.startswith("iceberg") else name

    geometry = "x,y" if "x,y" in statistics else "geom"
    result = bench.join(name, bench.shapes(NEAR), columns="id,id_right", left_geometry=geometry)

    assert bench.rows(result.subject) == nested_loop(POINTS, NEAR) != Counter()
    assert share_opened(result.left) < 0.25


def test_no_box_is_narrower_than_its_shapes(tmp_path):
    def boxes(table, *columns, **options):
        pq.write_table(table, tmp_path / "file", **options)
        return list(row_group_boxes(pq.read_metadata(tmp_path / "file"), columns))

    [box] = boxes(with_covering(shapes_table([None] * 2), [(170, 0, -170, 1), (0.1, 0, 0.7, 1)]), "geom")
    assert shapely.box(*box).covers(shapely.box(-180, 0, 180, 1))
    [box] = boxes(with_covering(shapes_table([None]), [(0.1, 0.1, 0.7, 0.7)]), "geom")
    assert shapely.box(*box).covers(shapely.box(0.1, 0.1, 0.7, 0.7))
    assert boxes(pa.table({"x": [np.nan], "y": [1.0]}), "x", "y") == [ANYWHERE]
    assert boxes(pa.table({"x": [1.0], "y": [1.0]}), "x", "y", write_statistics=False) == [ANYWHERE]


PILE = [*[shapely.Point(1, 1)] * 300, *[shapely.Point(2.9, 2.9)] * 100, shapely.Point(8, 8), None]
STACK = [*[shapely.Point(1.5, 1.5).buffer(1.5)] * 200, shapely.box(0, 0, 2, 2), shapely.box(20, 0, 22, 2)]


@pytest.mark.parametrize(
    ("how", "strategy"), [("inner", "broadcast"), ("full", "partitioned"), ("semi", "partitioned")]
)
def test_a_count_over_piles_multiplies(bench, how, strategy):
    kinds = [(None, "a", "b")[at % 3] for at in range(len(PILE))]
    left, right = bench.shapes(PILE, kind=kinds, day=[1] * len(PILE)), bench.shapes(STACK)
    options = {"group_by": "day", "aggregates": "count, count(kind), max(kind)", "partitions": 3}

    result = bench.join(left, right, how=how, strategy=strategy, **options)

    lefts = [pair[0] for pair in nested_loop(PILE, STACK, how=how).elements()]
    known = [kinds[at] for at in lefts if at is not None]
    lone = [(None, 1, 0, None)] if how == "full" else []
    assert bench.rows(result.subject) == Counter([(1, len(known), sum(map(bool, known)), "b"), *lone])
    assert sum(task.candidates or 0 for stage in result.stages for task in stage.tasks) < 100


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_semi_and_anti_joins_stop_at_a_match(bench, how):
    zones = [*STACK, *(shapely.Point(1.5, 1.5).buffer(1.4 + at / 1e4) for at in range(200))]

    result = bench.join(bench.shapes(PILE), bench.shapes(zones), how=how, columns="id")

    assert bench.rows(result.subject) == nested_loop(PILE, zones, how=how)
    assert (
        sum(task.rows_out or 0 for stage in result.stages if stage.is_join for task in stage.tasks) < 1000
    )  # Of 120,300.


def rows_through(result, stage, count):
    return sum(getattr(task, count) for each in result.stages if stage in each.name for task in each.tasks)


@pytest.mark.parametrize("seed", range(5))
def test_a_coarse_map_meets_every_box_that_overlaps_a_marked_one(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 3000, (2000, 2)).astype(float)
    boxes = np.hstack(
        [corners, corners + rng.choice([0, 0, 1, 40, np.inf], (2000, 2), p=[0.4, 0.3, 0.2, 0.099, 0.001])]
    )
    cuts = np.sort(rng.integers(100, 2900, (2, coarse_map.SQUARES - 1)), axis=1).astype(float)
    marked, others = boxes[:200], boxes[200:, None]

    met = coarse_map.CoarseMap.of(cuts, np.vstack([marked, np.full(4, np.nan)])).meets(boxes[200:])

    overlap = ((others[..., :2] <= marked[:, 2:]) & (others[..., 2:] >= marked[:, :2])).all(axis=2).any(axis=1)
    assert overlap.any()
    assert met[overlap].all()
    assert met.mean() < overlap.mean() + 0.05


def test_rows_far_from_every_shape_of_the_smaller_side_are_not_shuffled(bench):
    world, near = bench.shapes(POINTS), bench.shapes(NEAR)
    in_meters = {"predicate": "dwithin", "distance": 1500, "distance_unit": "meters"}

    def within_meters(i, j):
        return j == 1 and great_circle_meters(NEAR[1], POINTS[i]) <= 1500

    def reversed_pairs(pairs):
        return Counter(pair[::-1] for pair in pairs)

    by_distance = nested_loop(POINTS, NEAR, None, also=within_meters)
    for sides, options, expected in (
        ((world, near), {"how": "right"}, nested_loop(POINTS, NEAR, how="right")),
        ((world, near), {"how": "semi", "columns": "id"}, nested_loop(POINTS, NEAR, how="semi")),
        ((world, near), in_meters | {"right_where": "id = 1"}, by_distance),
        ((near, world), in_meters | {"left_where": "id = 1"}, reversed_pairs(by_distance)),
    ):
        result = bench.join(
            *sides, strategy="partitioned", partitions=3, mode="append", **{"columns": "id,id_right"} | options
        )
        assert bench.rows(result.subject) == expected
        assert rows_through(result, "route", "rows_in") > len(POINTS)
        assert rows_through(result, "route", "rows_out") < len(POINTS) * 0.6
    assert bench.pairs(world, near, strategy="partitioned", how="left") == nested_loop(POINTS, NEAR, how="left")


@pytest.mark.parametrize("order", ["none", "by place", "by place in each file", "none, with a giant"])
def test_points_in_no_order_are_sampled_from_a_quarter_of_their_row_groups(bench, tmp_path, order):
    places = np.random.default_rng(5).normal(size=(4, 4000, 2))
    places[..., 0] = np.sort(places[..., 0], axis=1) if order == "by place in each file" else places[..., 0]
    places = places.reshape(-1, 2)
    shapes = shapely.points(places[np.argsort(places[:, 0])] if order == "by place" else places)
    shapes[1500] = shapely.Point(0, 0).buffer(2, 500) if "giant" in order else shapes[1500]
    for at in range(4):
        pq.write_table(shapes_table(shapes)[at * 4000 :][:4000], tmp_path / f"{at}.parquet", row_group_size=1000)
    zones = [shapely.box(-1, -1, 0, 0), shapely.box(0, 0, 1, 1)]

    for strategy in ("partitioned", "broadcast"):
        options = {"strategy": strategy, "partitions": 4, "how": "left", "columns": "id,id_right"}
        result = bench.join(str(tmp_path), bench.shapes(zones), left_geometry="geom", **options)

        assert bench.rows(result.subject) == nested_loop(shapes, zones, how="left")
        assert result.left.rows == len(shapes)
        assert rows_through(result, "sample", "rows_in") - len(zones) == (4000 if order == "none" else 16000)
        [joined] = (stage for stage in result.stages if stage.is_join)
        assert max(task.rows_in for task in joined.tasks) < 1.5 * len(shapes) / 4
