"""The manual's samples run, and its links and option table are true."""

import re
import shlex
import subprocess

import pyarrow as pa
import pyogrio
import pytest
import shapely
from cluster_stack import program
from support import ROOT, load_dag, shapes_table

from airflow_spatial_skew.model.join import JoinRequest

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ZONES = shapes_table([shapely.box(0, 0, 2, 2), shapely.box(5, 5, 6, 6)], zone=["a", "b"])


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_python_samples_compile(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for sample in samples(page, "python"):
        compile(sample, page, "exec")


def test_every_join_option_is_documented():
    page = (ROOT / "docs/join.md").read_text()
    assert {name for name in JoinRequest.model_fields if f"`{name}`" not in page} == {"left", "right", "output"}


@pytest.mark.usefixtures("airflow_database")
def test_the_join_samples_run(bench, tmp_path):
    from pendulum import datetime

    def here(sample):
        return re.sub(r"\b(fleet|reference)\.", f"{bench.namespace}.", sample)

    pyogrio.write_arrow(ZONES, tmp_path / "zones.gpkg", geometry_name="geom", geometry_type="Polygon", crs="EPSG:4326")
    (tmp_path / "pings.csv").write_text(
        "id,lon,lat,speed,day\n1,1,1,10,2026-03-01\n2,1,1,20,2026-03-02\n3,9,9,0,2026-03-01\n"
    )
    for line in here(samples("docs/loading.md", "sh")[0]).splitlines():
        subprocess.run(shlex.split(line), cwd=tmp_path, check=True)
    assert bench.rows(bench.name("pings_by_zone"), "id") == {(1,): 1, (2,): 1}
    bench.lake.catalog.drop_table(bench.name("pings_by_zone"))

    dag, function = samples("docs/join.md", "python")
    for source in (dag, *samples("README.md", "python")):
        assert load_dag(here(source)).test(logical_date=datetime(2026, 3, 1)).state == "success"
    for source in (function, *samples("docs/from-sedona.md", "python")):
        exec(here(source), {"spark": bench.spark})

    assert (
        bench.read(bench.name("pings_per_zone")).to_pydict()
        == pa.table({"zone": ["a"], "count": [2], "pace": [15.0]}).to_pydict()
    )
    assert bench.rows(bench.name("pings_by_zone"), "id") == {(1,): 1}
    assert (
        bench.rows(bench.name("nightly"), "id", "zone") == bench.rows(bench.name("moved")) == {(1, "a"): 1, (2, "a"): 1}
    )


def test_the_compose_file_is_valid_and_binds_only_loopback():
    import json

    line = [program("docker-compose", ROOT / ".tools/servers/bin"), "config", "--format", "json"]
    stack = json.loads(
        subprocess.run(line, cwd=ROOT, env={"STACK_PASSWORD": "x"}, capture_output=True, check=True).stdout
    )
    services = stack["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["airflow-migrate"]
