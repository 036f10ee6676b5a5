"""What spark-submit runs. Its arguments are the file that holds an `Envelope`, and that file's key."""

import logging
import sys
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet

from airflow_spatial_skew.errors import SpatialSkewError
from airflow_spatial_skew.models import Model, Request
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.runtime.runner import execute, job_module
from airflow_spatial_skew.runtime.scratch import exit_with_owner_of
from airflow_spatial_skew.spark.worker import collect_garbage_seldom
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake

_KEY = "--secret="
"""Airflow and Spark both mask an argument of this name."""


class Envelope(Model):
    """It is encrypted: it holds the catalog's secrets, and a cluster gives its file to every executor."""

    job: str
    request: dict[str, Any]
    run_id: str
    origin: str
    request_digest: str
    catalog: CatalogSpec
    state_namespace: str
    conf: dict[str, str]

    @classmethod
    def of(cls, request: Request, job: Job) -> "Envelope":
        return cls(
            job=request.job,
            request=request.model_dump(mode="json"),
            run_id=job.run_id,
            origin=job.origin,
            request_digest=job.request,
            catalog=job.lake.spec,
            state_namespace=job.lake.state_namespace,
            conf=dict(job.conf),
        )

    def seal(self, file: Path) -> str:
        """Write it, and return the argument that opens it."""
        key = Fernet.generate_key()
        file.write_bytes(Fernet(key).encrypt(self.model_dump_json().encode()))
        return _KEY + key.decode()

    @classmethod
    def unsealed(cls, file: Path, argument: str) -> "Envelope":
        return cls.model_validate_json(Fernet(argument.removeprefix(_KEY)).decrypt(file.read_bytes()))


def main(path: str, key: str) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("airflow_spatial_skew").setLevel(logging.INFO)
    collect_garbage_seldom()
    exit_with_owner_of(Path(path).parent)
    envelope = Envelope.unsealed(Path(path), key)
    job = Job(Lake(envelope.catalog, envelope.state_namespace), envelope.run_id, envelope.origin, None, envelope.conf)
    job.request = envelope.request_digest
    try:
        execute(job_module(envelope.job).REQUEST.build(**envelope.request), job, record_errors=True)
    except SpatialSkewError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return 0
