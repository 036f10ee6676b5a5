"""The quarterly DAG, the drift sensor and the commands."""

import threading
from datetime import UTC, datetime

import pytest
from layouts import append_foreign, build, drift, files, lay_out, numbered, pairs_of, towns
from support import ROOT, load_dag, task_states

TASKS = ("check_drift", "build", "review", "rewrite", "verify")


def respond(session, detail, answer):
    """What the API server does with a reviewer's click."""
    from airflow.models.trigger import handle_event_submit
    from airflow.triggers.base import TriggerEvent

    detail.responded_by, detail.responded_at = {"id": "1", "name": "reviewer"}, datetime.now(UTC)
    detail.chosen_options, detail.params_input = [answer], {}
    event = TriggerEvent(detail.as_resume_event_payload())
    handle_event_submit(event, task_instance=detail.task_instance, session=session)


def run_answering(dag, answer, **conf):
    """Run the DAG while a reviewer waits. Returns the tasks' states, and what the reviewer was shown."""
    from airflow.models.hitl import HITLDetail
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session

    shown, done = [], threading.Event()

    def review():
        while not done.wait(1):
            with create_session(scoped=False) as session:
                waiting = session.query(HITLDetail).join(TaskInstance).filter(TaskInstance.state == "awaiting_input")
                for detail in waiting.filter(TaskInstance.dag_id == dag.dag_id).all():
                    # The test runner stores the paused task's state once more, and would undo an instant answer.
                    done.wait(3)
                    shown.append(detail.body)
                    respond(session, detail, answer)

    reviewer = threading.Thread(target=review)
    reviewer.start()
    try:
        states = task_states(dag.test(run_conf=conf))
    finally:
        done.set()
        reviewer.join()
    return [states[name] for name in TASKS], shown


@pytest.mark.usefixtures("airflow_database")
def test_the_quarterly_dag_rewrites_after_a_review_and_then_does_nothing(tables):
    rows = numbered(towns(2000))
    table, dag = tables.put(rows), load_dag((ROOT / "dags" / "quarterly_layout.py").read_text())
    conf = {"table": table, "state_namespace": tables.lake.state_namespace, "target_rows": 400}

    assert run_answering(dag, "Approve", **conf)[0][:2] == ["failed", "upstream_failed"], "a first layout is opt-in"
    states, shown = run_answering(dag, "Approve", first_layout=True, **conf)
    assert states == ["success"] * 5
    assert "A rewrite would move" in shown[0]
    assert tables.rows(table, "id", "geom") == pairs_of(rows)
    assert {live.version for live in files(tables, table)} == {1}

    before = tables.lake.table(table).metadata_location
    assert run_answering(dag, "Approve", **conf) == (["success", *["skipped"] * 4], [])
    assert tables.lake.table(table).metadata_location == before


@pytest.mark.usefixtures("airflow_database")
def test_the_sensor_fires_once_on_foreign_rows_and_the_operator_appends_in_place(bench):
    table = bench.put(numbered(towns(1000)))
    lay_out(bench, table, 250)
    shared = {"table": table, "state_namespace": bench.lake.state_namespace}
    dag = load_dag(f"""
        from airflow.sdk import DAG
        from airflow_spatial_skew.sensors import MappingDriftSensor

        with DAG("{bench.namespace}") as dag:
            MappingDriftSensor(task_id="drift", timeout=0, **{shared!r})
    """)
    assert task_states(dag.test()) == {"drift": "skipped"}
    append_foreign(bench, table, numbered(towns(250, 1), 1000))
    fired = dag.test().get_task_instance("drift")
    assert "20% of its rows were written by others" in fired.xcom_pull("drift")["message"]
    assert task_states(dag.test()) == {"drift": "skipped"}

    dag = load_dag(f"""
        from airflow.sdk import DAG
        from airflow_spatial_skew.operators import AppendWithMappingOperator

        with DAG("{bench.namespace}_append") as dag:
            source = "{bench.put(numbered(towns(100, 2), 2000))}"
            AppendWithMappingOperator(task_id="append", source=source, where="id < 2050", **{shared!r})
    """)
    assert task_states(dag.test()) == {"append": "success"}
    assert drift(bench, table).foreign_share == pytest.approx(250 / 1300)


def test_the_commands_that_need_no_spark(bench):
    table = bench.put(numbered(towns(1000)))
    build(bench, table, target_rows=250)
    dry = bench.command("mapping", "rewrite", table, "--dry-run").stdout
    assert "Would add the columns layout_cell, layout_version" in dry
    assert "Would add the partition field layout_cell" in dry
    assert bench.command("mapping", "drift", table).returncode == 1

    lay_out(bench, table, 250)
    listed = {each["partition"]: each["cells"] for each in bench.json("mapping", "show", table, "--cells")["listing"]}
    assert listed.keys() == {str(live.cell) for live in files(bench, table)}
    window = bench.json("window", table, "--bbox=-74.1,40.6,-73.8,40.9", "--cells")
    assert 0 < len(window["cells"]) < len(listed)
    assert all(listed[each["partition"]] == each["cells"] for each in window["cells"])
    refused = bench.command("mapping", "rollback", table)
    assert (refused.returncode, "no predecessor" in refused.stderr) == (2, True)
