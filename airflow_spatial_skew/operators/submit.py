"""Running a request as a Spark application, through spark-submit."""

import inspect
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context

from airflow_spatial_skew.errors import BadInput, ExecutorsLack, SpatialSkewError, choices, needing_extra
from airflow_spatial_skew.models import Request, Result
from airflow_spatial_skew.operators.base import TakesRequest, connection, no_retry_on_bad_input, run_identity

if TYPE_CHECKING:
    from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook

    from airflow_spatial_skew.runtime.job import Job, Prepared

_LOCAL_CONNECTION = "spatial_skew_local"
_LAUNCHER = "import sys\nfrom airflow_spatial_skew.runtime.submitted import main\nsys.exit(main(*sys.argv[1:]))\n"
_NOT_FOR_USERS = {
    "conf",
    "conn_id",
    "application_args",
    "java_class",
    "track_driver_via_k8s_api",
    "yarn_track_via_rm_api",
}
"""We set these, or they would let spark-submit return before the job ends."""
_REPLACED_BY_FLAGS = {"packages": "spark.jars.packages", "py_files": "spark.submit.pyFiles", "files": "spark.files"}
"""spark-submit ignores each of these settings once it has the flag."""


class SparkJobOperator(TakesRequest, BaseOperator):
    """Checks the request on the worker, submits it, and reads its result from the runs table.

    `spark_submit` holds further arguments of SparkSubmitHook, such as `jars` or `proxy_user`. This is no
    SparkSubmitOperator, since importing that loads OpenLineage and Kubernetes each time a DAG is parsed.
    """

    template_fields: Sequence[str] = ("spark_conn_id", "spark_conf", "spark_submit")
    _hook: "SparkSubmitHook | None" = None

    job_run_id = ""
    """Set once the task runs, for its link to the report."""

    def __init__(
        self,
        *,
        spark_conn_id: str | None = None,
        spark_conf: dict[str, Any] | None = None,
        spark_submit: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf
        self.spark_submit = spark_submit

    def execute(self, context: Context) -> Any:
        with no_retry_on_bad_input():
            result = self.run_job(context)
        self.log.info("%s", self.describe(result))
        return result.summary()

    def describe(self, result: Any) -> str:
        return json.dumps(result.summary())

    def run_job(self, context: Context) -> Result:
        from airflow_spatial_skew.runtime.job import Job
        from airflow_spatial_skew.runtime.runner import recorded_result

        given = self.spark_conf or {}
        conf = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in given.items()}
        request, job = self.build_request(), Job(self.open_lake(), *run_identity(context), conf=conf)
        self.job_run_id = job.run_id
        if result := recorded_result(request, job):
            self.log.info("An earlier attempt finished run %s, so nothing is submitted.", job.run_id)
            return result
        conn_id = self._connect(job)
        try:
            self._submit(conn_id, request, job)
        except ExecutorsLack as lack:
            self.log.warning("The executors lack %s. Submitting again.", lack)
            self._submit(conn_id, request, job.knowing(lack))
        if result := recorded_result(request, job):
            return result
        raise SpatialSkewError(f"Spark ended without recording run {job.run_id}. Read the driver's log, then retry.")

    def _submit(self, conn_id: str, request: Request, job: "Job") -> None:
        from airflow_spatial_skew.runtime.runner import prepare
        from airflow_spatial_skew.runtime.scratch import private_folder
        from airflow_spatial_skew.tables.runs import Runs

        prepared, runs = prepare(request, job), Runs(job.lake)
        earlier_errors = len(runs.errors(job.run_id))
        with private_folder() as folder:
            launcher = folder / "spatial_skew_job.py"
            launcher.write_text(_LAUNCHER)
            self._hook = self._staged(folder, conn_id, job, prepared)
            try:
                # For a Kubernetes master the hook exports no variables, though in client mode the driver runs here.
                self._hook.submit(str(launcher), env=os.environ | (self._hook._env_vars or {}))
            except Exception:
                for error in runs.errors(job.run_id)[earlier_errors:]:
                    raise error from None
                raise

    def _connect(self, job: "Job") -> str:
        """The id of the connection to submit through."""
        from airflow_spatial_skew.runtime.launch import choose_master

        if self.spark_conn_id:
            found = connection(self.spark_conn_id, "spark_conn_id")  # The hook would take a missing one for YARN.
            choose_master(job.lake.spec, "sc://" if found.conn_type == "spark_connect" else found.host or "yarn", "")
            return self.spark_conn_id
        master = choose_master(job.lake.spec, job.conf.get("spark.master"), "spark_conn_id")
        os.environ[f"AIRFLOW_CONN_{_LOCAL_CONNECTION.upper()}"] = json.dumps({"conn_type": "spark", "host": master})
        return _LOCAL_CONNECTION

    def _staged(self, folder: Path, conn_id: str, job: "Job", prepared: "Prepared[Result]") -> "SparkSubmitHook":
        """Write the job's files into the folder, and point spark-submit at them."""
        with needing_extra("Submitting to Spark", "submit"):
            from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook

        from airflow_spatial_skew.runtime.launch import launch_settings
        from airflow_spatial_skew.runtime.submitted import Envelope
        from airflow_spatial_skew.spark import settings
        from airflow_spatial_skew.spark.class_archive import archive_environment
        from airflow_spatial_skew.spark.java import choose_java
        from airflow_spatial_skew.spark.session import require_local_spark, zip_package

        given: dict[str, Any] = {"name": "spatial-skew"} | (self.spark_submit or {})
        allowed = inspect.signature(SparkSubmitHook).parameters.keys() - _NOT_FOR_USERS
        for name in sorted(given.keys() - allowed):
            raise BadInput(f"spark_submit cannot have {name!r}. {choices(name, allowed)} Settings go in spark_conf.")
        with needing_extra("A k8s:// master", "kubernetes", RuntimeError, NameError):
            target = SparkSubmitHook(conn_id=conn_id, **given)._connection
        defaults = settings.cluster_defaults(given.get("properties_file")) | dict(job.conf)
        given["deploy_mode"] = target["deploy_mode"] or defaults.get("spark.submit.deployMode")
        envelope = folder / "spatial_skew_job.sealed"
        secret = Envelope.of(prepared.request, job).seal(envelope)
        conf = launch_settings(job.lake.spec, prepared.jars, target["master"], job.conf)
        for name, key in _REPLACED_BY_FLAGS.items():
            given[name] = _listed(given.get(name), conf.pop(key, None))
        environment, argument = dict(settings.DRIVER_ENVIRONMENT), str(envelope)
        if settings.is_local(target["master"]):
            require_local_spark()
            environment |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
            if not os.environ.get("SPARK_HOME"):
                given.setdefault("spark_binary", str(Path(sys.executable).with_name("spark-submit")))
        else:
            choose_java()
            given["py_files"] = _listed(given["py_files"], zip_package(folder))
        if given["deploy_mode"] != "cluster":
            # It outranks `spark.pyspark.python`, which names a Python that may exist only on the executors.
            conf.setdefault("spark.pyspark.driver.python", sys.executable)
        elif target["master"].startswith(("yarn", "k8s")):
            given["files"], argument = _listed(given["files"], str(envelope)), envelope.name
        else:
            raise BadInput(f"Spark runs no Python job in cluster mode on {target['master']}. Use client mode.")
        given["env_vars"] = environment | archive_environment() | (given.get("env_vars") or {})
        return SparkSubmitHook(conf=conf, conn_id=conn_id, application_args=[argument, secret], **given)

    def on_kill(self) -> None:
        if self._hook is not None:
            self._hook.on_kill()


def _listed(*items: str | None) -> str:
    return ",".join(filter(None, items))
