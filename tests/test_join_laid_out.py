"""A laid-out side is read cell by cell, and gives the same rows."""

import numpy as np
import pytest
import shapely
from layouts import append_foreign, numbered
from support import nested_loop

from airflow_spatial_skew.model.layout import BuildMappingRequest, RewriteLayoutRequest


def test_a_laid_out_side_is_not_shuffled_until_another_writer_adds_rows(bench):
    rng = np.random.default_rng(0)
    points = [*shapely.points(np.vstack([rng.normal(10, 3, (3000, 2)), np.full((1500, 2), 10.5)])), None]
    points.append(shapely.LineString([(0, 0), (20, 20)]))
    zones = [*shapely.buffer(shapely.points(rng.uniform(0, 30, (40, 2))), 0.7), shapely.Point(10, 10).buffer(4, 400)]
    laid, other = bench.shapes(points), bench.shapes(zones)
    bench.run(BuildMappingRequest.build(table=laid, target_rows=300))
    bench.run(RewriteLayoutRequest.build(table=laid, first_layout=True))
    options = {"strategy": "partitioned", "partitions": 6}

    result = bench.join(laid, other, how="full", **options)

    assert bench.read(result.subject).column_names == ["id", "geom", "id_right", "geom_right"]
    assert bench.rows(result.subject, "id", "id_right") == nested_loop(points, zones, how="full")
    (routed,) = (stage for stage in result.stages if stage.name == "read and route")
    assert sum(task.rows_in for task in routed.tasks) == len(zones)
    loads = [task.rows_in for stage in result.stages if stage.is_join for task in stage.tasks]
    assert max(loads) == pytest.approx(np.mean(loads), rel=0.6)

    near = {"predicate": "dwithin", "distance": 0.5, "distance_unit": "crs"}
    assert bench.pairs(other, laid, how="left", **near, **options) == nested_loop(zones, points, "dwithin", "left", 0.5)

    append_foreign(bench, laid, numbered([zones[0].centroid], -1))
    foreign = bench.join(laid, other, columns="id", **options)
    assert "laid out" not in foreign.plan.reason
    assert foreign.rows == nested_loop([*points, zones[0].centroid], zones).total()
