"""`spatial_join()` goes the operator's way, and leaves the session as it found it."""

import gc
import time
from collections import Counter
from pathlib import Path

import pytest
import shapely
from hot_key_support import Pings
from pyspark import SparkConf
from support import nested_loop

from airflow_spatial_skew import api, spatial_join
from airflow_spatial_skew.join.request import JoinOptions
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.shuffle import Transport

POINTS, ZONES = ["POINT (1 1)", "POINT (9 9)"], ["POLYGON ((0 0, 2 0, 2 2, 0 2, 0 0))"]


def test_every_option_is_a_typed_and_documented_keyword():
    assert api.JoinKeywords.__annotations__.keys() == JoinOptions.model_fields.keys()
    for name, field in JoinOptions.model_fields.items():
        assert f":param {name}: {field.description}" in spatial_join.__doc__


@pytest.mark.parametrize("strategy", ["broadcast", "partitioned", "sedona"])
def test_no_setting_of_the_session_changes(bench, strategy):
    def state():
        return bench.sql("SET"), bench.spark.sparkContext.getConf().getAll(), bench.spark.catalog.listTables()

    left, right = (bench.spark.table(f"embedded.{bench.shapes(side)}") for side in (POINTS, ZONES))
    before = state()

    joined = spatial_join(left, right, strategy=strategy, columns=["id", "id_right"])

    assert Counter(map(tuple, joined.collect())) == nested_loop(POINTS, ZONES)
    assert state() == before


def test_approved_hot_keys_reach_the_function(bench, monkeypatch):
    pings, engines, start = Pings(bench), [], api._start
    pings.decide(pings.propose({"town": 0.5}), "town")
    monkeypatch.setattr(api, "_start", lambda *given: engines.append(start(*given)) or engines[-1])
    frame = bench.spark.table(f"embedded.{pings.table}")

    for namespace in (bench.lake.state_namespace, "absent"):
        assert spatial_join(frame, frame, on=["city"], strategy="salted", state_namespace=namespace).count() == 1

    assert [engine.record.hot_set_version for engine, _ in engines] == [1, None]


@pytest.mark.parametrize("strategy", ["broadcast", "partitioned"])
def test_a_union_or_coalesce_after_the_join_changes_no_row(bench, strategy):
    points = [f"POINT ({x} {x % 7})" for x in range(60)]
    zones = [shapely.box(x, 0, x + 3, 3) for x in range(0, 90, 5)]
    left, right = (bench.spark.table(f"embedded.{bench.shapes(side)}") for side in (points, zones))
    joined = spatial_join(left, right, how="right", strategy=strategy, partitions=3, columns=["id", "id_right"])
    inner = spatial_join(left, right, strategy=strategy, partitions=3, columns=["id", "id_right"])

    found = Counter(map(tuple, joined.union(inner).coalesce(2).collect()))

    assert found == nested_loop(points, zones, how="right") + nested_loop(points, zones)


def test_rows_stay_out_of_plain_files_where_spark_would_encrypt_them(bench, monkeypatch):
    job = Job(bench.lake)
    assert job.passes_rows_in_files
    conf = SparkConf().set("spark.io.encryption.enabled", "TRUE")
    monkeypatch.setattr(job.context, "getConf", lambda: conf)
    assert job.transport == Transport()


def test_the_files_behind_a_result_stay_while_it_can_be_read_and_then_go(bench):
    points = shapely.points(range(5000), 1)
    left, right = (bench.spark.table(f"embedded.{bench.shapes(side)}") for side in (points, ZONES))
    context = bench.spark.sparkContext

    def join():
        gc.collect()
        time.sleep(1.5)  # Py4J tells the JVM of dropped objects once a second.
        context._jvm.System.gc()
        before = set(Path(context._temp_dir).glob("spatial-skew-rows-*"))
        joined = spatial_join(left, right, how="left", strategy="partitioned", columns=["id", "id_right"])
        [folder] = set(Path(context._temp_dir).glob("spatial-skew-rows-*")) - before
        return joined.where("id >= 0"), folder

    joined, folder = join()
    assert joined.count() == len(points)
    assert any(folder.iterdir())
    join()
    assert Counter(map(tuple, joined.collect())) == nested_loop(points, ZONES, how="left")
    del joined
    assert any(join() and not folder.exists() for _ in range(5))
