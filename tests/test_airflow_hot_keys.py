"""The example DAGs, the review and the sensors, on a real scheduler, triggerer and API server."""

import json
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pyarrow as pa
import pytest
import shapely
from airflow_server import ADMIN, running_airflow
from hot_key_support import Pings, cities, record_join
from support import ROOT, Bench, nested_loop

from airflow_spatial_skew.jobs.check import find_join
from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.model.profile import Keyed
from airflow_spatial_skew.store.catalog import CatalogSpec, Lake
from airflow_spatial_skew.store.hot_keys import HotKeyStore

EXAMPLES = [ROOT / "dags" / f"{name}.py" for name in ("hot_key_review", "hot_set_growth_alert", "join_in_pipeline")]
CATALOG = {"iceberg_conn_id": "warehouse"}
OWN_DAGS = """
from datetime import timedelta
from airflow.sdk import DAG, BaseNotifier
from airflow_spatial_skew.operators import ReviewHotKeysOperator, SpatialJoinOperator
from airflow_spatial_skew.sensors import BalanceTrendSensor, HotSetGrowthSensor

class Note(BaseNotifier):
    template_fields = ("text", "path")
    text, path = "{{ alert.message }}", "{{ params.notes }}"

    def notify(self, context):
        with open(self.path, "a") as notes:
            print(self.text, file=notes)

shared = {"default_args": {"iceberg_conn_id": "warehouse"}, "render_template_as_native_obj": True}
city = {"table": "{{ params.table }}", "key": "city"}
with DAG("salted", **shared):
    sides = {"left": "{{ params.table }}", "right": "{{ params.right }}", "output": "{{ params.output }}"}
    SpatialJoinOperator(task_id="join", on="city", strategy="salted", **sides)
for name, wait in {"watch": 600, "glance": 5}.items():
    with DAG(name, **shared):
        HotSetGrowthSensor(task_id="growth", deferrable=True, poke_interval=1, timeout=wait, notifiers=Note(), **city)
with DAG("trend", **shared):
    BalanceTrendSensor(task_id="trend", table="{{ params.table }}", timeout=0, notifiers=[Note()])
for name, seconds in {"review": 600, "hasty_review": 1}.items():
    with DAG(name, **shared):
        ReviewHotKeysOperator(task_id="review", response_timeout=timedelta(seconds=seconds), **city)
"""


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warehouse")
    return {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}


@pytest.fixture
def lake(catalog):
    return Lake(CatalogSpec(name="warehouse", properties=catalog))


@pytest.fixture(scope="module")
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, catalog, statsd):
    folder = tmp_path_factory.mktemp("airflow")
    (folder / "own.py").write_text(OWN_DAGS)
    env = {
        "AIRFLOW_CONN_WAREHOUSE": json.dumps({"conn_type": "iceberg", "extra": catalog}),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
        "AIRFLOW__METRICS__STATSD_ON": "true",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": r"^spatial_skew\.",
    }
    with running_airflow(folder, [*EXAMPLES, folder / "own.py"], ("scheduler", "triggerer"), env) as airflow:
        yield airflow


def question(airflow, run):
    airflow.wait_for_task(run, "review", "awaiting_input")
    return airflow.api("GET", f"{run}/taskInstances/review/-1/hitlDetails")


def answer(airflow, run, chosen, reason=None):
    body = {"chosen_options": chosen, "params_input": {"reason": reason}}
    airflow.api("PATCH", f"{run}/taskInstances/review/-1/hitlDetails", body)
    return airflow.wait_for_run(run)


def gauges(statsd):
    sent = {}
    with suppress(BlockingIOError):
        while True:
            name, _, value = statsd.recv(4096).decode().rpartition(":")
            sent[name.removeprefix("airflow.spatial_skew.")] = value
    return sent


def test_parsing_the_examples_loads_no_engine():
    code = f"""
import runpy, sys
for path in {list(map(str, EXAMPLES))}:
    runpy.run_path(path)
print([name for name in ("pyspark", "pyarrow", "pyiceberg", "numpy", "shapely") if name in sys.modules])"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == "[]"


def test_a_review_takes_no_default_answer():
    from airflow_spatial_skew.operators import ReviewHotKeysOperator

    with pytest.raises(BadInput, match="a timeout must never approve"):
        ReviewHotKeysOperator(task_id="review", table="fleet.pings", key="city", defaults=["Approve all"])


@pytest.mark.timeout(1200)
def test_profile_review_salted_join_and_then_one_alert(airflow, statsd, lake, tmp_path):
    tables, names = Bench(lake), cities({"Lagos": 0.3, "Testville": 0.1}, 10_000)
    pings = {"table": tables.put(pa.table({"city": names})), "notes": str(tmp_path / "notes")}

    run = airflow.trigger("hot_key_review", table=pings["table"], **CATALOG)
    (lagos,) = [option for option in question(airflow, run)["options"] if "Add 'Lagos': 30.0%" in option]
    assert set(answer(airflow, run, [lagos], "Testville is a load test").values()) == {"success"}
    (decision,) = HotKeyStore(lake, Keyed(table=pings["table"], key="city")).hot_set().decisions
    assert (decision.keys, decision.decided_by, decision.reason) == (["Lagos"], ADMIN, "Testville is a load test")
    sent, about = gauges(statsd), f"{pings['table'].replace('.', '_')}.city"
    assert (sent[f"hot_set_size.{about}"], sent[f"key_ratio.{about}"]) == ("1|g", "500.0|g")

    right, output = tables.put(pa.table({"city": sorted(set(names))})), tables.name("joined")
    assert airflow.wait_for_run(airflow.trigger("salted", right=right, output=output, **pings)) == {"join": "success"}
    plan = find_join(lake, output).plan
    assert (plan.hot_set_version, plan.hot_keys) == (1, ["Lagos"])
    assert tables.rows(output) == Counter((name,) for name in names)

    watch = airflow.trigger("watch", **pings)
    airflow.wait_for_task(watch, "growth", "deferred")
    lake.table(pings["table"]).append(pa.table({"city": ["Accra"] * 2500}))
    daily = airflow.trigger("hot_set_growth_alert", table=pings["table"], **CATALOG)
    assert airflow.wait_for_run(daily) == {"profile": "success", "growth": "success"}
    assert airflow.xcom(daily, "growth")["facts"] == ["hot Accra"]
    assert airflow.wait_for_run(watch) == {"growth": "success"}

    again = airflow.trigger("watch", **pings)
    airflow.wait_for_task(again, "growth", "deferred")
    assert (tmp_path / "notes").read_text().count("'Accra': 20.0% of the rows") == 1
    airflow.api("PATCH", again, {"state": "success"})


def test_a_timeout_and_a_moved_base_change_nothing_and_no_change_asks_nobody(airflow, lake):
    pings = Pings(Bench(lake))
    pings.propose({"![a](b)": 0.2})
    hasty, patient = (airflow.trigger(dag, table=pings.table) for dag in ("hasty_review", "review"))
    assert r"\!\[a\]\(b\)" in question(airflow, patient)["body"]
    assert airflow.wait_for_run(hasty) == {"review": "failed"}
    assert pings.store.hot_set().decisions == []

    pings.decide(pings.propose({"b": 0.2}), "b")
    assert answer(airflow, patient, ["Approve all"]) == {"review": "failed"}
    assert "the set has moved to version 1" in airflow.logs("logs/dag_id=review/*/*/*.log")

    quiet, glance = (airflow.trigger(dag, table=pings.table) for dag in ("review", "glance"))
    assert airflow.wait_for_run(quiet) == {"review": "success"}
    assert airflow.xcom(quiet, "review").items() >= {"reviewed": False, "version": 1, "keys": ["b"]}.items()
    assert airflow.wait_for_run(glance) == {"growth": "skipped"}


def test_a_drifting_join_alerts_once(airflow, lake, tmp_path):
    states = []
    for ratios in ([1.2, 1.5, 1.8, 2.1], [2.4]):
        for ratio in ratios:
            record_join(lake, "fleet.drifting", ratio)
        run = airflow.trigger("trend", table="fleet.drifting", notes=str(tmp_path / "notes"))
        states.append(airflow.wait_for_run(run)["trend"])
    assert states == ["success", "skipped"]
    assert (tmp_path / "notes").read_text().count("is losing its balance") == 1


def test_the_example_pipeline_joins_one_day(airflow, lake):
    tables = Bench(lake)
    points, zones = [shapely.Point(x, 1) for x in range(6)], [shapely.box(0, 0, 2, 2), shapely.box(2, 0, 9, 2)]
    sides = {"left": tables.shapes(points, day=["2026-03-01"] * 4 + ["2026-03-02"] * 2), "right": tables.shapes(zones)}

    run = airflow.trigger("join_in_pipeline", output=tables.name("out"), day="2026-03-01", **sides, **CATALOG)

    states = airflow.wait_for_run(run)
    assert (states.pop("balance_trend"), set(states.values())) == ("skipped", {"success"})
    assert tables.rows(tables.name("out"), "id", "id_right") == nested_loop(points[:4], zones, "within")
    assert "has 2 new rows" in airflow.xcom(run, "publish")
