"""The joins that are timed, and the settings that the other side may choose from."""

from typing import NamedTuple


class Case(NamedTuple):
    left: str
    right: str
    baselines: list[str]
    """Each is grid:partitions:indexed side, broadcast:side, or `aqe` for Spark's own equi-join."""
    columns: str = "id,speed,id_right"
    options: tuple[str, ...] = ()
    test: str = "ST_Intersects(l.g, r.g)"


def between_polygons(left, right, predicate):
    return Case(left, right, CHOICES[:1], "id,id_right", ("--predicate", predicate), f"ST_{predicate}(l.g, r.g)")


WIDE = ["id", "h3_r5", "speed", *(f"number{at}" for at in range(20)), *(f"text{at}" for at in range(6)), "id_right"]
NEAR = ("--predicate", "dwithin", "--distance", "0.0005", "--distance-unit", "crs")
IN_METERS = ("--predicate", "dwithin", "--distance", "50", "--distance-unit", "meters")
CHOICES = ["quadtree:64:right", "kdbtree:16:right", "quadtree:64:left", "broadcast:right"]
CASES = {
    "dense": Case("pings", "districts", CHOICES),
    "stacked": Case("pings_stacked", "districts", ["equalgrid:200:right"]),
    "polygons": Case("buildings", "blocks", CHOICES, "id,id_right"),
    "within": between_polygons("buildings", "blocks", "within"),
    "contains": between_polygons("blocks", "buildings", "contains"),
    "touches": between_polygons("buildings", "blocks", "touches"),
    "giants": Case("pings", "zones", ["kdbtree:16:right"]),
    "wide": Case("pings_wide", "districts", CHOICES, ",".join(WIDE)),
    "lines": Case("roads", "districts", CHOICES, "id,id_right"),
    "dwithin": Case("pings", "stops", CHOICES, options=NEAR, test="ST_DWithin(l.g, r.g, 0.0005D)"),
    "roads": Case("pings", "roads", CHOICES, options=NEAR, test="ST_DWithin(l.g, r.g, 0.0005D)"),
    "roads_in_meters": Case("pings", "roads", [], options=IN_METERS),
    "self": Case("blocks", "blocks", CHOICES, "id,id_right"),
    "small_left": Case(
        "districts_few", "pings", ["broadcast:left", "quadtree:64:left", "kdbtree:16:left"], "id,id_right"
    ),
    "sorted": Case("pings_sorted", "districts", CHOICES),
    "even": Case("pings_even", "districts_even", CHOICES),
    "tiny": Case("pings_few", "districts_few", ["broadcast:right", "kdbtree:2:right"]),
    "keys": Case("pings_stacked", "cells", ["aqe"], options=("--on", "h3_r5"), test="l.h3_r5 = r.h3_r5"),
}
