"""A small join and query in a temporary catalog, whose JVM saves its classes for later runs on this machine."""

import logging
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_spatial_skew.join.request import JoinRequest
from airflow_spatial_skew.models import Request
from airflow_spatial_skew.query.request import SqlRequest
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.runtime.runner import execute
from airflow_spatial_skew.spark.class_archive import SWITCH, archive_path, saved_archive
from airflow_spatial_skew.spark.internals import stop_jvm
from airflow_spatial_skew.spark.session import require_local_spark
from airflow_spatial_skew.spark.settings import PACKAGES, is_on
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake

KEPT_ARCHIVES = 4
_POINTS = "(SELECT *, ST_Point(x, y) AS g FROM a.points)"
_QUERIES = (
    "SELECT id, double(id) AS x, 1d AS y FROM range(9)",
    f"SELECT p.id, avg(ST_X(q.g)) AS x FROM {_POINTS} p JOIN {_POINTS} q ON ST_DWithin(p.g, q.g, 1) GROUP BY p.id",
    f"SELECT id, round(ST_Area(ST_GeomFromWKB(ST_AsBinary(g))), 2) AS area FROM {_POINTS} ORDER BY y, x LIMIT 5",
)

log = logging.getLogger(__name__)


def rehearse_later(job: Job) -> None:
    """Once for each Java and Spark, in a process of the lowest priority. It fetches no jar that the job did not."""
    own_jars = any(key == PACKAGES or key.startswith("spark.jars") for key in job.conf)
    with_sedona = "sedona" in job.jars and job.lake.spec.is_local and not own_jars
    path = archive_path(with_sedona)
    if not (path and is_on(os.environ.get(SWITCH))) or saved_archive() in (path, archive_path(True)):
        return
    with suppress(OSError):  # It was tried before, or there is no home to write in.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".log").open("x") as output:
            line = ["nice", "-n", "19", sys.executable, "-m", __name__, *(["sedona"] if with_sedona else [])]
            subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
        log.info("Saving Spark's classes to %s in the background, so that later runs start sooner.", path.parent)


def rehearse(with_sedona: bool) -> None:
    require_local_spark()
    if (path := archive_path(with_sedona)) is None or path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unfinished = Path(folder, path.name)
        os.environ["SPATIAL_SKEW_HOME"] = folder
        os.environ["SPARK_SUBMIT_OPTS"] = shlex.join([f"-XX:ArchiveClassesAtExit={unfinished}", "-Xlog:cds*=error"])
        for request in _requests(folder, with_sedona):
            execute(request, job := Job(Lake(CatalogSpec.embedded()), master="local[1]"))
        stop_jvm(job.context)
        unfinished.rename(path)
    for old in sorted(path.parent.glob("*.jsa"), key=lambda each: -each.stat().st_mtime)[KEPT_ARCHIVES:]:
        old.unlink(missing_ok=True)


def _requests(folder: str, with_sedona: bool) -> list[Request]:
    """The first decides which jars the JVM gets."""
    pq.write_table(pa.table({"shape": ["POINT (0 0)"]}), file := f"{folder}/points.parquet")
    sides = {"left": file, "right": file, "left_geometry": "shape", "right_geometry": "shape"}
    join = JoinRequest.build(**sides, output="a.joined", strategy="partitioned")
    outputs = ("a.points", "a.near", "a.areas") if with_sedona else ()
    return [*(SqlRequest(sql=sql, output=output) for output, sql in zip(outputs, _QUERIES, strict=False)), join]


if __name__ == "__main__":
    rehearse(with_sedona="sedona" in sys.argv[1:])
