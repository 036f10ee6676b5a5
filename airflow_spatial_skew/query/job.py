"""Run a query with our engine doing its spatial joins, commit its rows, and record how balanced the joins were."""

from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.join.job import written_once
from airflow_spatial_skew.join.result import JoinResult
from airflow_spatial_skew.query.request import SqlRequest
from airflow_spatial_skew.query.tables import NamedTables
from airflow_spatial_skew.runtime.job import Job, Prepared
from airflow_spatial_skew.spark.settings import WITH_SEDONA

REQUEST, RESULT = SqlRequest, JoinResult


def prepare(request: SqlRequest, job: Job) -> Prepared[JoinResult]:
    tables = NamedTables.of(job.lake, request.sql, request.snapshots)
    if request.output in tables.pinned:
        raise BadInput(f"{request.output} is both an input and the output. Write to another table.")
    job.lake.find(request.output)  # It refuses a malformed name.
    pinned = request.model_copy(update={"snapshots": tables.snapshots})

    def run() -> JoinResult:
        module = job.import_while_spark_starts("airflow_spatial_skew.query.run")
        if tables.has_join:
            job.start_workers()
        query = module.QueryRun(pinned, job, tables)
        return written_once(pinned, job, query.output, query.run)

    return Prepared(pinned, run, WITH_SEDONA if tables.are_all else WITH_SEDONA | {"views"})
