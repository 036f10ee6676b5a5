"""Every operator and sensor in a row, for features.py. Run as a script, it writes what each step took to a file."""

import json
import os
import sys
import time
from pathlib import Path

from airflow.sdk import DAG, BaseOperator, chain, task


@task
def start_airflow():
    """A DAG test's first task waits several seconds for Airflow's API server."""


with DAG("empty"):  # Airflow's own first-use cost is not ours.
    BaseOperator(task_id="nothing")
start = time.perf_counter()

from airflow_spatial_skew import operators, sensors  # noqa: E402
from airflow_spatial_skew.task_groups import BalancedJoinTaskGroup  # noqa: E402

table, zones, more = os.environ["FEATURE_TABLES"].split()
keyed, once = {"table": table, "key": "h3_r5"}, {"timeout": 0}
every = {"iceberg_conn_id": "lake", "state_namespace": f"{table.partition('.')[0]}_state", "trigger_rule": "all_done"}
with DAG("features", default_args=every) as dag:
    join = BalancedJoinTaskGroup("g", left=table, right=zones, output=f"{table}_out", columns="id,speed,id_right")
    chain(
        start_airflow(),
        join,
        operators.DiagnoseOperator(task_id="diagnose", run=join.join.output),
        sensors.BalanceTrendSensor(task_id="trend", table=f"{table}_out", **once),
        operators.ProfileSkewOperator(task_id="profile", **keyed),
        operators.ProposeHotKeysOperator(task_id="propose", **keyed),
        sensors.HotSetGrowthSensor(task_id="growth", **keyed, **once),
        operators.BuildMappingOperator(task_id="build", table=table, target_rows=100_000),
        operators.RewriteLayoutOperator(task_id="rewrite", table=table, first_layout=True),
        operators.AppendWithMappingOperator(task_id="append", table=table, source=more),
        sensors.MappingDriftSensor(task_id="drift", table=table, **once),
    )
with DAG("parsed_only"):
    operators.ReviewHotKeysOperator(task_id="review", **keyed)
    operators.TuneJoinOperator(task_id="tune", left=table, right=zones)
    operators.SplitGeometriesOperator(task_id="split", table=zones, output=f"{table}_pieces")
parsing = time.perf_counter() - start

if __name__ == "__main__":
    ran = dag.test().get_task_instances()
    assert not [each.task_id for each in ran if each.state == "failed"]
    seconds = {each.task_id.removeprefix("g.").replace("assert_balanced", "check"): each.duration for each in ran}
    Path(sys.argv[1]).write_text(json.dumps(seconds | {"parsing": parsing}))
