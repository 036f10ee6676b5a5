"""Real parts for all tests: one local Spark, one SQLite catalog, and Airflow with its own database."""

import os
import shutil
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from uuid import uuid4

import pytest

# Airflow reads these once, when it is first imported.
HOME = Path(tempfile.mkdtemp(prefix="spatial-skew-tests-"))
os.environ |= {
    "AIRFLOW_HOME": str(HOME / "airflow"),
    "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    "AIRFLOW__CORE__DAGS_FOLDER": str(HOME / "dags"),
    "AWS_EC2_METADATA_DISABLED": "true",
    "SPATIAL_SKEW_CLASS_ARCHIVE": "false",
    "SPATIAL_SKEW_HOME": str(HOME / "lake"),
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
(HOME / "dags").mkdir()

from cluster_stack import running_stack  # noqa: E402
from support import LIGHT_JVM, Bench  # noqa: E402

from airflow_spatial_skew.runtime.job import Job  # noqa: E402
from airflow_spatial_skew.spark.settings import PACKAGES, spark_version  # noqa: E402
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake  # noqa: E402
from airflow_spatial_skew.tables.spark_catalog import SEDONA_VERSION, packages_for  # noqa: E402

os.environ["SPARK_SUBMIT_OPTS"] = LIGHT_JVM


SLOW_FIXTURES = {"spark", "stack", "airflow_database", "history_server", "show"}
LONGEST = {
    "test_cluster",
    "test_demo",
    "test_catalogs",
    "test_scheduler",
    "test_join_spark35",
    "test_join_properties",
    "test_like_java",
}
"""They start first, so that neither process ends alone."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Only the tests that start no Spark, server or scheduler.")
    parser.addoption("--core", action="store_true", help="No long test, and every seventh case of the slow ones.")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    if config.getoption("--quick"):
        kept = [each for each in items if not is_slow(each)]
    elif config.getoption("--core"):
        cases = (list(group) for _, group in groupby(items, lambda item: item.function))
        thinned = (group[::7] if len(group) > 2 and is_slow(group[0]) else group for group in cases)
        kept = [each for group in thinned for each in group if not each.get_closest_marker("long")]
    else:
        return
    config.hook.pytest_deselected(items=[each for each in items if each not in kept])
    items[:] = kept


def is_slow(item):
    return bool(SLOW_FIXTURES & {*item.fixturenames}) or any(map(item.get_closest_marker, ("slow", "long")))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything was installed for the tests, a missing program is a failure."""
    report = yield
    if report.skipped and os.environ.get("SPATIAL_SKEW_NO_SKIPS") and "shared folder" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def spark():
    """One JVM with every jar. A failed task is retried, as on a cluster."""
    conf = {"spark.driver.memory": "2g", "spark.sql.shuffle.partitions": "2"}
    jars, catalog = frozenset({"iceberg", "sedona", "views"}), CatalogSpec.embedded()
    if spark_version({}).startswith("3."):  # Some mirrors have no later Sedona for it.
        conf[PACKAGES] = ",".join(packages_for(catalog, jars, {})).replace(SEDONA_VERSION, "1.8.0")
    job = Job(Lake(catalog), master="local[2,2]", conf=conf, jars=jars)
    yield job.spark
    job.context.stop()


@pytest.fixture
def lake():
    """The embedded catalog, with a state namespace of this test's own."""
    return Lake(CatalogSpec.embedded(), f"state_{uuid4().hex[:8]}")


@pytest.fixture
def tables(lake):
    """Tables in a namespace of this test's own, without Spark."""
    return Bench(lake)


@pytest.fixture
def bench(tables, spark):
    """The same, with Spark running for the jobs."""
    tables.spark = spark
    return tables


@pytest.fixture(scope="module")
def stack():
    with running_stack() as running:
        yield running


@pytest.fixture(scope="session")
def airflow_database():
    subprocess.run(["airflow", "db", "migrate"], check=True, capture_output=True)
