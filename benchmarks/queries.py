"""Queries of SpatialBench's kinds: whole `spatial-skew sql` processes against Sedona's, with equal rows required.

python benchmarks/queries.py FOLDER [--queries NAME ...] [--limit TIMES]

`spatialbench-cli` must be on the path, to make 6M trips and 20,000 buildings. The zones are the world's time zones.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
from joins import timed
from sedona_baseline import settings
from workloads import shaped, zones

from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.settings import WITH_SEDONA
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake

VIEWS = """
WITH trip AS (SELECT *, ST_GeomFromWKB(t_pickuploc) AS pickup, ST_GeomFromWKB(t_dropoffloc) AS dropoff FROM bench.trip),
building AS (SELECT b_buildingkey AS id, ST_GeomFromWKB(b_boundary) AS outline FROM bench.building),
zone AS (SELECT id, ST_GeomFromWKB(geom_wkb) AS outline FROM bench.zone)
"""
QUERIES = {
    "near_a_point": "SELECT t_tripkey FROM trip WHERE ST_DWithin(pickup, ST_Point(-111.76, 34.87), 0.45)",
    "in_one_zone": """SELECT count(*) AS trips FROM trip
        WHERE ST_Intersects(pickup, (
            SELECT ST_ConvexHull(outline) FROM zone WHERE ST_Contains(outline, ST_Point(-111.76, 34.87)) LIMIT 1
        ))""",
    "top_tips": """SELECT z.id, count(*) AS trips FROM zone z
        JOIN (SELECT pickup FROM trip ORDER BY t_tip DESC, t_tripkey LIMIT 1000) t ON ST_Within(t.pickup, z.outline)
        GROUP BY z.id""",
    "zones_in_a_box": """SELECT z.id, count(*) AS trips, avg(t_totalamount) AS amount FROM trip, zone z
        WHERE ST_Intersects(ST_PolygonFromEnvelope(-115, 30, -100, 40), z.outline) AND ST_Within(pickup, z.outline)
        GROUP BY z.id""",
    "near_buildings": """SELECT b.id, count(*) AS trips FROM trip
        JOIN building b ON ST_DWithin(pickup, b.outline, 0.0045) GROUP BY b.id""",
    "overlaps": """SELECT a.id, b.id AS other,
        round(ST_Area(ST_Intersection(a.outline, b.outline)) / ST_Area(a.outline), 6) AS share
        FROM building a JOIN building b ON a.id < b.id AND ST_Intersects(a.outline, b.outline)""",
    "every_zone": """SELECT z.id, count(t_tripkey) AS trips, avg(t_distance) AS distance
        FROM zone z LEFT JOIN trip ON ST_Within(pickup, z.outline) GROUP BY z.id""",
    "across_zones": """SELECT count(*) AS trips FROM trip
        JOIN zone a ON ST_Within(pickup, a.outline) JOIN zone b ON ST_Within(dropoff, b.outline) WHERE a.id <> b.id""",
    "far_from_buildings": """SELECT count(*) AS trips FROM trip
        WHERE NOT EXISTS (SELECT 1 FROM building b WHERE ST_DWithin(pickup, b.outline, 0.01))""",
    "meters_from_buildings": """SELECT b.id, count(*) AS trips FROM trip
        JOIN building b ON ST_DistanceSphere(pickup, b.outline) < 500 GROUP BY b.id""",
    "five_nearest": """SELECT t_tripkey, round(avg(ST_Distance(pickup, b.outline)), 6) AS apart
        FROM trip JOIN building b ON ST_KNN(pickup, b.outline, 5, false) GROUP BY t_tripkey""",
}


def build(folder):
    subprocess.run(["spatialbench-cli", "-T", "trip,building", "--parts", "4", "-o", folder / "made"], check=True)
    pq.write_table(shaped(zones()), folder / "made/zone.parquet")
    for name, path in {"trip": "trip", "building": "building", "zone": "zone.parquet"}.items():
        line = ["spatial-skew", "load", folder / "made" / path, f"bench.{name}", "--geometry", "none"]
        subprocess.run([*line, "--mode", "replace"], check=True)


def sedona(name):
    """It broadcasts a small side unasked, which is its fastest way."""
    conf = settings(None, "broadcast") | {"sedona.join.autoBroadcastJoinThreshold": "64m"}
    job = Job(Lake(CatalogSpec.embedded()), conf=conf | {"spark.sql.defaultCatalog": "embedded"}, jars=WITH_SEDONA)
    job.spark.sql(VIEWS + QUERIES[name]).writeTo("bench.theirs").createOrReplace()


def taken_rows(lake, name):
    rows = lake.table(name).scan().to_arrow()
    lake.catalog.purge_table(name)
    return rows.sort_by([(column, "ascending") for column in rows.column_names])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--queries", nargs="+", choices=QUERIES, default=QUERIES)
    parser.add_argument("--limit", type=float, default=3.5, help="Stop Sedona at this many times our seconds.")
    parser.add_argument("--sedona", help=argparse.SUPPRESS)
    given = parser.parse_args()
    os.environ["SPATIAL_SKEW_HOME"] = str(given.folder)
    if given.sedona:
        sedona(given.sedona)
        return
    lake = Lake(CatalogSpec.embedded())
    if lake.find("bench.zone") is None:
        build(given.folder)
    for name in given.queries:
        ours, _ = timed(["spatial-skew", "sql", VIEWS + QUERIES[name], "bench.ours", "--mode", "replace"], os.environ)
        found = taken_rows(lake, "bench.ours")
        theirs = timed([sys.executable, __file__, given.folder, "--sedona", name], os.environ, given.limit * ours)
        if theirs is None:
            print(f"{name:22} ours {ours:5.1f} s  Sedona stopped at {given.limit * ours:.0f} s", flush=True)
            continue
        rows = "equal" if taken_rows(lake, "bench.theirs").columns == found.columns else "DIFFERENT"
        print(
            f"{name:22} ours {ours:5.1f} s  Sedona {theirs[0]:5.1f} s  {theirs[0] / ours:.1f}x  {rows} rows", flush=True
        )


if __name__ == "__main__":
    main()
