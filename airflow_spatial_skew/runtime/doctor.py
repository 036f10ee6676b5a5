"""Check each part that a job needs, and give the remedy for each that fails."""

import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from uuid import uuid4

import pyarrow as pa

from airflow_spatial_skew.errors import SpatialSkewError
from airflow_spatial_skew.models import Model
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark import settings
from airflow_spatial_skew.spark.executors import EXECUTOR_MODULES, missing_on_executors
from airflow_spatial_skew.spark.java import OLDEST, REMEDY, choose_java, java_command
from airflow_spatial_skew.spark.session import require_local_spark
from airflow_spatial_skew.tables.commit import NewTable, begin
from airflow_spatial_skew.tables.pyiceberg_internals import table_of
from airflow_spatial_skew.tables.spark_catalog import catalog_settings


class Check(Model):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def examine(job: Job) -> list[Check]:
    """A check is left out if one that it depends on has failed."""
    checks: list[Check] = []

    def passes(name: str, test: Callable[[], str], remedy: str) -> bool:
        try:
            checks.append(Check(name=name, ok=True, detail=test()))
        except Exception as error:
            detail = job.lake.spec.redact(" ".join(str(error).strip().splitlines()[:2]))[:400]
            checks.append(Check(name=name, ok=False, detail=detail, remedy=remedy))
        return checks[-1].ok

    has_java = passes("Java", _java, REMEDY)
    has_spark = passes("PySpark", _pyspark, "Run: pip install --force-reinstall pyspark==4.1.3 pyspark-client==4.1.3")
    has_catalog = passes("catalog", partial(_catalog, job), "Check the catalog's URI and credentials, and the network.")
    if has_catalog:
        passes(
            "storage", partial(_storage, job), "Give these credentials read, write and delete access to the warehouse."
        )
    if has_java and has_spark and has_catalog:
        job.jars = frozenset({"iceberg"})
        remedy = (
            f"Let Spark reach a Maven repository, or put the jars on the cluster and set {settings.PACKAGES} to ''."
        )
        if passes("Spark and its jars", partial(_jars, job), f"Check the master's address. {remedy}"):
            passes("executors", partial(_executors, job), "Install requirements-executor.txt in the executors' Python.")
    return checks


def _java() -> str:
    choose_java()
    printed = subprocess.run([java_command() or "java", "-version"], capture_output=True, text=True, check=True).stderr
    found = re.search(r'version "(\d+)[^"]*"', printed)
    if not found or int(found[1]) < OLDEST:
        raise SpatialSkewError(f"Java is too old: {found[0] if found else printed}")
    return found[0]


def _pyspark() -> str:
    require_local_spark()
    with suppress(PackageNotFoundError):  # If only one of them is installed, nothing is overwritten.
        full, client = version("pyspark"), version("pyspark-client")
        if full != client:
            raise SpatialSkewError(f"pyspark {full} and pyspark-client {client} overwrite each other's files.")
    return f"Spark {settings.spark_version({})}"


def _catalog(job: Job) -> str:
    catalog_settings(job.lake.spec)
    return f"{job.lake.spec.name} has {len(job.lake.catalog.list_namespaces())} namespaces"


def _storage(job: Job) -> str:
    # A table that is staged and never committed tells us where the catalog puts ours, and with which credentials.
    table = table_of(begin(job.lake, f"{job.lake.state_namespace}.runs", NewTable(pa.schema([("probe", pa.int32())]))))
    location = f"{table.location()}/metadata/doctor-{uuid4().hex}"
    with table.io.new_output(location).create() as file:
        file.write(b"probe")
    with table.io.new_input(location).open() as file:
        file.read()
    table.io.delete(location)
    return f"wrote, read and deleted a file in {table.location()}"


def _jars(job: Job) -> str:
    from airflow_spatial_skew.spark.settings import quoted

    job.spark.sql(f"SHOW NAMESPACES IN {quoted(job.lake.spec.name)}").collect()
    return f"Spark {job.context.version} on {job.context.master} opened the catalog"


def _executors(job: Job) -> str:
    if missing := missing_on_executors(job.context, (*EXECUTOR_MODULES, "duckdb", "h3ronpy")):
        raise SpatialSkewError(f"They lack {missing}, so some jobs cannot run, and joins may fall back to Sedona's.")
    return "they have the Python packages"
