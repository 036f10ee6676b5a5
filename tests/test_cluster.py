"""Executors in processes of their own, PostgreSQL and S3, and what happens when they fail."""

import json
import os
import subprocess
import sys
import venv
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import shapely
from airflow_server import running_airflow
from cluster_stack import DATABASE_SECRET, STORE_SECRET, kill_tree, running_stack, wait
from pyarrow.fs import FileSelector
from support import Bench, nested_loop, shapes_table

from airflow_spatial_skew.cli.main import main
from airflow_spatial_skew.cluster.settings import catalog_settings
from airflow_spatial_skew.jobs.check import find_join
from airflow_spatial_skew.model.base import Result
from airflow_spatial_skew.store.catalog import Lake
from airflow_spatial_skew.store.runs import Runs

RNG = np.random.default_rng(0)
POINTS = [*shapely.points(np.vstack([RNG.uniform(0, 20, (3000, 2)), np.full((2000, 2), 3.0)])), None]
ZONES = [*shapely.buffer(shapely.points(RNG.uniform(0, 25, (60, 2))), 1), shapely.Point(5, 5).buffer(6, 1000)]


@pytest.fixture(scope="module")
def stack():
    with running_stack() as running:
        yield running


class Remote(Bench):
    def __init__(self, stack, catalog=None):
        super().__init__(Lake(catalog or stack.catalog))
        self.lake.state_namespace, self.stack = f"state_{self.namespace}", stack
        self.inputs, self.out = [self.put(shapes_table(side), files=3) for side in (POINTS, ZONES)], self.name("out")

    def start(self, *arguments, conf=None, master=None):
        """The command, as a user would configure it."""
        properties = self.lake.spec.properties.items()
        env = {
            f"PYICEBERG_CATALOG__LAKE__{key.upper().replace('.', '__').replace('-', '_')}": value
            for key, value in properties
        }
        line = [
            "spatial-skew",
            *map(str, arguments),
            "--catalog",
            "lake",
            "--state-namespace",
            self.lake.state_namespace,
        ]
        line += ["--json", "--master", master or self.stack.master]
        line += [f"--conf={key}={value}" for key, value in (self.stack.conf | (conf or {})).items()]
        self.log = self.stack.folder / f"{self.namespace}.log"
        with self.log.open("w") as log:
            return subprocess.Popen(line, env=os.environ | env, stdout=subprocess.PIPE, stderr=log)

    def start_join(self, *options, **more):
        return self.start("join", *self.inputs, self.out, "--columns", "id,id_right", *options, **more)

    def finish(self, process):
        printed = process.communicate()[0]
        assert process.returncode == 0, self.log.read_text()[-4000:]
        return json.loads(printed)

    def wait_for_a_file(self):
        folder = FileSelector(f"lake/warehouse/{self.namespace}/out/data", allow_not_found=True)
        wait(lambda: self.stack.files.get_file_info(folder), f"a data file; see {self.log}")


@pytest.fixture
def remote(stack):
    return Remote(stack)


SLOW = ("--strategy", "partitioned", "--partitions", 48)


def test_an_executor_killed_mid_join_and_speculative_writers_change_no_row(remote):
    eager = {"spark.speculation": "true", "spark.speculation.quantile": "0.1", "spark.speculation.multiplier": "0"}
    join = remote.start_join(*SLOW, "--how", "full", conf=eager | {"spark.speculation.minTaskRuntime": "1ms"})
    remote.wait_for_a_file()
    kill_tree(remote.stack.executors()[0])
    result = remote.finish(join)
    assert "Lost executor" in remote.log.read_text()
    assert remote.rows(remote.out) == nested_loop(POINTS, ZONES, how="full")
    assert "driver" not in {task["executor"] for stage in result["stages"] for task in stage["tasks"]}


@pytest.mark.parametrize("part", ["driver", "database", "store"])
def test_losing_a_part_mid_run_commits_nothing_and_the_retry_writes_once(remote, part):
    options, here = (*SLOW, "--mode", "append", "--run-id", "daily:2026/03"), {"master": "local[2]"}
    join = remote.start_join(*options, **here)
    remote.wait_for_a_file()
    if part == "driver":
        kill_tree(join.pid)
        join.communicate()
    else:
        with getattr(remote.stack, part).gone():
            join.communicate()
        assert (join.returncode, "\nError: " in remote.log.read_text()) == (3, True)
    remote.lake = Lake(remote.lake.spec, remote.lake.state_namespace)
    assert remote.lake.find(remote.out) is None

    remote.finish(remote.start_join(*options[4:], **here))

    assert remote.rows(remote.out) == nested_loop(POINTS, ZONES)


def test_a_rest_catalog_is_read_by_spark_and_committed_to(stack):
    remote = Remote(stack, stack.rest_catalog())
    result = remote.finish(remote.start_join("--left-where", "abs(id) >= 0", "--mode", "append", master="local[2]"))
    assert (result["left"]["reader"][:5], result["right"]["reader"]) == ("spark", "direct")
    assert remote.rows(remote.out) == nested_loop(POINTS, ZONES)


def test_twenty_writers_of_a_new_runs_table_lose_nothing(remote):
    def record(number):
        lake = Lake(remote.lake.spec, remote.lake.state_namespace)
        Runs(lake).record("test", "", Result(run_id=str(number), subject="a.b"))

    with ThreadPoolExecutor(20) as threads:
        list(threads.map(record, range(20)))
    assert Counter(row["run_id"] for row in Runs(remote.lake).history()) == Counter(map(str, range(20)))


def test_executors_without_our_packages_are_diagnosed_and_auto_uses_sedona(remote, tmp_path):
    venv.create(tmp_path / "bare")
    bare = {"spark.pyspark.python": str(tmp_path / "bare/bin/python")}
    doctor = remote.start("doctor", conf=bare)
    checks = json.loads(doctor.communicate()[0])["checks"]
    assert (doctor.returncode, [check["name"] for check in checks if not check["ok"]]) == (1, ["executors"])
    assert "numba" in checks[-1]["detail"]

    result = remote.finish(remote.start_join(conf=bare))

    assert (result["plan"]["strategy"], result["plan"]["reason"][:24]) == ("sedona", "the executors lack numpy")
    assert remote.rows(remote.out) == nested_loop(POINTS, ZONES)


def test_under_a_scheduler_a_task_is_killed_then_cleared_and_no_secret_leaks(remote, tmp_path):
    stack, marker = remote.stack, tmp_path / "dags.py"
    options = {"left": remote.inputs[0], "right": remote.inputs[1], "output": remote.out, "columns": "id,id_right"}
    options |= {"left_where": "abs(id) >= 0", "mode": "append", "state_namespace": remote.lake.state_namespace}
    options |= {"iceberg_conn_id": "lake", "spark_conn_id": "cluster", "spark_conf": stack.conf, "on_breach": "warn"}
    marker.write_text(
        "from airflow.sdk import DAG\nfrom airflow_spatial_skew.task_groups import BalancedJoinTaskGroup\n"
        "with DAG('remote') as dag:\n"
        f"    BalancedJoinTaskGroup('g', history_server_url='http://127.0.0.1:18080', **{options!r})\n"
    )
    lineage = tmp_path / "lineage.json"
    env = {
        "AIRFLOW_CONN_LAKE": json.dumps({"conn_type": "iceberg", "extra": stack.catalog.properties}),
        "AIRFLOW_CONN_CLUSTER": json.dumps({"conn_type": "spark", "host": stack.master}),
        "AIRFLOW__OPENLINEAGE__DISABLED": "false",
        "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps({"type": "file", "log_file_path": str(lineage), "append": True}),
    }
    with running_airflow(tmp_path / "airflow", [marker], env=env) as airflow:
        run = airflow.trigger("remote")
        wait(stack.executors, "the executors")
        ours = [airflow.processes["scheduler"].pid, *(server.process.pid for server in stack.spark)]
        listing = str(
            [child.as_dict(["cmdline"]) for pid in ours for child in psutil.Process(pid).children(recursive=True)]
        )
        airflow.api("PATCH", f"{run}/taskInstances/g.join", {"new_state": "failed"})
        wait(lambda: not stack.status()["activeapps"], "the application to end")
        assert remote.lake.find(remote.out) is None
        airflow.wait_for_run(run)

        clear = {"dry_run": False, "only_failed": False, "dag_run_id": run.rpartition("/")[2]}
        for _ in range(2):
            airflow.api("POST", "/dags/remote/clearTaskInstances", clear)
            assert airflow.wait_for_run(run) == {"g.join": "success", "g.assert_balanced": "success"}, airflow.logs(
                "logs/**/*.log"
            )
            assert remote.rows(remote.out) == nested_loop(POINTS, ZONES)
        assert len(remote.lake.table(remote.out).snapshots()) == 2
        shown = [
            airflow.api("GET", f"{run}/taskInstances/g.join{part}")
            for part in ("", "/xcomEntries/return_value", "/links")
        ]

    record = find_join(remote.lake, remote.out)
    assert shown[2]["extra_links"]["Spark History Server"].endswith(f"/history/{record.cluster.application_id}")
    events = [json.loads(line) for line in lineage.read_text().splitlines()]
    assert record.rows in [
        each.get("outputFacets", {}).get("outputStatistics", {}).get("rowCount")
        for event in events
        for each in event["outputs"]
    ]
    assert "balanced_join" in lineage.read_text()

    files = [
        *tmp_path.glob("airflow/**/*.log"),
        *stack.events.rglob("events_*"),
        *stack.folder.glob("*/app-*/*/stderr"),
        lineage,
    ]
    texts = {path: Path(path).read_text() for path in files} | {
        "listing": listing,
        "api": str(shown),
        "record": record.model_dump_json(),
    }
    assert any("spark.sql.catalog.lake.jdbc.password" in text for text in texts.values())
    assert [name for name, text in texts.items() if DATABASE_SECRET in text or STORE_SECRET in text] == []


def test_a_platforms_own_session_runs_a_request_and_records_it(bench):
    platform = bench.spark.builder.getOrCreate()
    for key, value in catalog_settings(bench.lake.spec).items():
        platform.conf.set(key, value)
    left, right = bench.shapes(POINTS), bench.shapes(ZONES)
    line = ["spatial-skew", "join", left, right, bench.name("out"), "--columns", "id,id_right", "--mode", "append"]
    line += [
        "--hosted",
        "--catalog",
        "embedded",
        "--run-id",
        "manual__1",
        "--state-namespace",
        bench.lake.state_namespace,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", line)
        main()
        main()
    assert bench.rows(bench.name("out")) == nested_loop(POINTS, ZONES)
    assert find_join(bench.lake, "manual__1").left.reader == "spark: direct access is off"
