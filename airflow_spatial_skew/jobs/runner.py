"""The one path from a request to its recorded result.

A job is the module `jobs.<request.kind>`. It has `REQUEST` and `RESULT`, its two types, and
`prepare(request, job) -> Prepared`, which checks metadata and must work on a machine with no Spark.
"""

from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from airflow_spatial_skew.cluster.session import plain_errors, stop_jvm
from airflow_spatial_skew.jobs.context import Job, Prepared
from airflow_spatial_skew.model.base import Request, Result
from airflow_spatial_skew.model.errors import ExecutorsLack, SpatialSkewError
from airflow_spatial_skew.store.runs import Runs


def job_module(kind: str) -> ModuleType:
    return import_module(f"airflow_spatial_skew.jobs.{kind}")


def prepare(request: Request, job: Job) -> Prepared[Result]:
    prepared: Prepared[Result] = job_module(request.kind).prepare(request, job)
    return prepared


def recorded_result(request: Request, job: Job) -> Result | None:
    return Runs(job.lake).find(job.run_id, job_module(request.kind).RESULT)


def execute(request: Request, job: Job, record_errors: bool = False) -> Any:
    """Run the request in this process, and return its job's `RESULT`. Recorded errors are the submitter's to handle."""
    runs = Runs(job.lake)
    try:
        with job.cleanup, plain_errors():
            prepared = prepare(request, job)
            job.jars = prepared.jars
            result = prepared.run().model_copy(update={"seconds": job.seconds})
    except SpatialSkewError as error:
        if isinstance(error, ExecutorsLack) and not record_errors:
            if job.master:
                stop_jvm(job.context)
            return execute(request, job.knowing(error))
        if record_errors:
            with suppress(Exception):  # The first error says more than a failure to record it.
                runs.record_error(request.kind, job.origin, job.run_id, error)
        raise
    runs.record(request.kind, job.origin, result)
    for callback in job.on_recorded:
        callback()
    return result
