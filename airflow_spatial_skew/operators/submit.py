"""Running a request as a Spark application, through spark-submit."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context

from airflow_spatial_skew.model.base import Request, Result
from airflow_spatial_skew.model.errors import ExecutorsLack, SpatialSkewError
from airflow_spatial_skew.operators.base import TakesRequest, connection, no_retry_on_bad_input, run_identity

if TYPE_CHECKING:
    from airflow_spatial_skew.jobs.context import Job, Prepared

_LOCAL_CONNECTION = "spatial_skew_local"
_LAUNCHER = "import sys\nfrom airflow_spatial_skew.jobs.submitted import main\nsys.exit(main(sys.argv[1]))\n"


class SparkJobOperator(TakesRequest, SparkSubmitOperator):
    """Checks the request on the worker, submits it, and reads its result from the runs table.

    It also takes SparkSubmitOperator's arguments, such as `executor_memory`.
    """

    template_fields: Sequence[str] = ("spark_conn_id", "spark_conf", *SparkSubmitOperator.template_fields)

    def __init__(
        self, *, spark_conn_id: str | None = None, spark_conf: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        # A retry finds an earlier attempt's commit by itself, so it need not reconnect to that attempt's driver.
        kwargs.setdefault("durable", False)
        kwargs.setdefault("name", "spatial-skew")
        super().__init__(**kwargs)
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf

    def execute(self, context: Context) -> Any:
        with no_retry_on_bad_input():
            result = self.run_job(context)
        self.log.info("%s", self.describe(result))
        return result.summary()

    def describe(self, result: Any) -> str:
        return json.dumps(result.summary())

    def run_job(self, context: Context) -> Result:
        from airflow_spatial_skew.jobs.context import Job
        from airflow_spatial_skew.jobs.runner import recorded_result

        given = (self.conf or {}) | (self.spark_conf or {})
        conf = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in given.items()}
        request, job = self.build_request(), Job(self.open_lake(), *run_identity(context), conf=conf)
        if result := recorded_result(request, job):
            self.log.info("An earlier attempt finished run %s, so nothing is submitted.", job.run_id)
            return result
        self._connect(job)
        try:
            self._submit(context, request, job)
        except ExecutorsLack as lack:
            self.log.warning("The executors lack %s. Submitting again.", lack)
            self._submit(context, request, job.knowing(lack))
        if result := recorded_result(request, job):
            return result
        raise SpatialSkewError(f"Spark ended without recording run {job.run_id}. Read the driver's log, then retry.")

    def _submit(self, context: Context, request: Request, job: "Job") -> None:
        from airflow_spatial_skew.jobs.runner import prepare
        from airflow_spatial_skew.store.runs import Runs

        prepared, runs = prepare(request, job), Runs(job.lake)
        earlier_errors = len(runs.errors(job.run_id))
        given = {name: getattr(self, name) for name in ("conf", "packages", "py_files", "files", "env_vars")}
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._stage(Path(folder), job, prepared)
                super().execute(context)
            except Exception:
                for error in runs.errors(job.run_id)[earlier_errors:]:
                    raise error from None
                raise
            finally:
                vars(self).update(given)

    def _connect(self, job: "Job") -> None:
        from airflow_spatial_skew.cluster.settings import choose_master

        if self.spark_conn_id:
            found = connection(self.spark_conn_id, "spark_conn_id")  # The hook would take a missing one for YARN.
            choose_master(job.lake.spec, "sc://" if found.conn_type == "spark_connect" else found.host or "yarn", "")
            self._conn_id = self.spark_conn_id
        else:
            master = choose_master(job.lake.spec, job.conf.get("spark.master"), "spark_conn_id")
            os.environ[f"AIRFLOW_CONN_{_LOCAL_CONNECTION.upper()}"] = json.dumps({"conn_type": "spark", "host": master})
            self._conn_id = _LOCAL_CONNECTION

    def _stage(self, folder: Path, job: "Job", prepared: "Prepared[Result]") -> None:
        """Write the job's files into a folder that only this user can read, and point spark-submit at them."""
        from airflow_spatial_skew.cluster import settings
        from airflow_spatial_skew.cluster.session import require_local_spark, zip_package
        from airflow_spatial_skew.jobs.submitted import Envelope

        target = self._get_hook()._connection
        launcher, envelope = folder / "spatial_skew_job.py", folder / "spatial_skew_job.json"
        launcher.write_text(_LAUNCHER)
        envelope.write_text(Envelope.of(prepared.request, job).model_dump_json())
        self.application, self.application_args = str(launcher), [str(envelope)]
        self.conf = settings.launch_settings(job.lake.spec, prepared.jars, target["master"], job.conf)
        if self.packages:
            self.packages = _listed(self.packages, self.conf.pop("spark.jars.packages", None))
        environment = dict(settings.DRIVER_ENVIRONMENT)
        if settings.is_local(target["master"]):
            require_local_spark()
            environment |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
            if not os.environ.get("SPARK_HOME"):
                self._spark_binary = self._spark_binary or str(Path(sys.executable).with_name("spark-submit"))
        else:
            self.py_files = _listed(self.py_files, zip_package(folder))
        if target["deploy_mode"] == "cluster":
            self.files, self.application_args = _listed(self.files, str(envelope)), [envelope.name]
        else:
            environment["PYSPARK_DRIVER_PYTHON"] = sys.executable
        self.env_vars = environment | (self.env_vars or {})
        self._hook = None

    def on_kill(self) -> None:
        if self._hook is not None:
            super().on_kill()


def _listed(*items: str | None) -> str:
    return ",".join(filter(None, items))
