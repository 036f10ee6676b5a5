"""What a job has to work with: its identity, the catalog, and Spark if it asks for it."""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from uuid import uuid4

import pyarrow as pa

from airflow_spatial_skew.errors import ExecutorsLack
from airflow_spatial_skew.models import Request, Result
from airflow_spatial_skew.receipt import Identity, Mode
from airflow_spatial_skew.runtime.launch import SESSION_DEFAULTS, launch_settings
from airflow_spatial_skew.runtime.scratch import private_folder
from airflow_spatial_skew.spark import settings
from airflow_spatial_skew.spark.executors import start_workers
from airflow_spatial_skew.spark.session import quieten_query_errors, ship_code, start_context
from airflow_spatial_skew.spark.settings import Jar
from airflow_spatial_skew.tables.catalog import SECRET_KEYS, Lake
from airflow_spatial_skew.tables.input import Input
from airflow_spatial_skew.tables.naming import SessionTable
from airflow_spatial_skew.tables.output import Audit, Output
from airflow_spatial_skew.tables.spark_catalog import catalog_settings, java_properties

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext
    from pyspark.sql import SparkSession

    from airflow_spatial_skew.spark.shuffle import Transport

R = TypeVar("R", bound=Result, covariant=True)

_SHARED_MEMORY = "/dev/shm"
_RECORDED_SETTINGS = re.compile(
    r"spark\.(spatial_skew|sedona|executor\.(memory|cores|instances)|driver\.memory|dynamicAllocation|serializer"
    r"|speculation|sql\.(adaptive|shuffle|session))"
)


@dataclass(frozen=True)
class Prepared(Generic[R]):
    """A request that has passed every check that needs no Spark."""

    request: Request
    """With its inputs pinned."""
    run: Callable[[], R]
    jars: frozenset[Jar] = frozenset()


@dataclass
class Job:
    lake: Lake
    run_id: str = field(default_factory=lambda: uuid4().hex)
    """The same for every retry."""
    origin: str = ""
    """The same even after the task is cleared."""
    master: str | None = "local[*]"
    """None under spark-submit, which has chosen it."""
    conf: Mapping[str, str] = field(default_factory=dict)
    jars: frozenset[Jar] = frozenset()
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Unwound when the job ends, however it ends."""
    on_recorded: list[Callable[[], None]] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    request: str = ""
    """The digest of the request as it was given, before its inputs were pinned."""
    owns_session = True

    def __post_init__(self) -> None:
        self.origin = self.origin or self.run_id

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def direct(self) -> bool:
        """Whether tasks may read and write Parquet themselves, where a table allows it."""
        return settings.is_on(self.setting(settings.DIRECT))

    def setting(self, key: str) -> str | None:
        """As far as it is known before Spark starts."""
        return self.conf.get(key)

    @property
    def time_zone(self) -> str:
        return self.setting(settings.TIME_ZONE) or "UTC"

    def output(self, name: str, schema: pa.Schema, kind: str, mode: Mode | None, **options: Any) -> Output:
        identity, audit = Identity(self.run_id, self.origin, self.request), map(self.setting, settings.AUDIT_SETTINGS)
        session: dict[str, Any] = {"time_zone": self.time_zone, "audit": Audit(*audit)}
        return Output(self.lake, name, schema, kind, identity, mode, **session, **options)

    def knowing(self, lack: ExecutorsLack) -> "Job":
        """The same job, to be started again."""
        return replace(self, conf={**self.conf, settings.EXECUTORS_LACK: str(lack)}, on_recorded=[])

    @cached_property
    def context(self) -> "SparkContext":
        context = start_context(self.master, launch_settings(self.lake.spec, self.jars, self.master or "", self.conf))
        ship_code(context)
        return context

    def import_while_spark_starts(self, module: str) -> ModuleType:
        import_module("pyspark")
        with ThreadPoolExecutor(1) as thread:
            imported = thread.submit(import_module, module)
            _ = self.context
            return imported.result()

    def start_workers(self) -> Future[str]:
        """They load the join's code while the driver plans. The result is what the executors lack."""
        started = start_workers(self.context, "airflow_spatial_skew.join.task:load_worker")
        self.cleanup.callback(wait, [started])  # Spark would print the stack of a job that is cut short.
        return started

    @property
    def executors_lack(self) -> str:
        return "" if settings.is_local(self.context.master or "") else self.start_workers().result()

    @cached_property
    def spark(self) -> "SparkSession":
        """A session of our own, so that the catalog's secrets stay out of any other."""
        from pyspark.sql import SparkSession

        from airflow_spatial_skew.spark.internals import make_active, set_on_application

        spark = SparkSession(self.context).newSession()
        catalog = catalog_settings(self.lake.spec) if "iceberg" in self.jars else {}
        for key, value in java_properties(self.lake.spec).system.items() if catalog else ():
            self.context.setSystemProperty(key, value)
        for key in filter(re.compile(SECRET_KEYS).search, catalog):
            # An event log redacts a job's properties only if the application's own settings have their keys.
            set_on_application(self.context, key, "(set on the session)")
        own = (key for key in self.conf if spark.conf.isModifiable(key) or key in settings.AUDIT_SETTINGS)
        session = {key: self.conf[key] for key in (*own, *(self.conf.keys() & SESSION_DEFAULTS))}
        for key, value in (SESSION_DEFAULTS | catalog | session).items():
            spark.conf.set(key, value)
        make_active(spark)
        quieten_query_errors()
        return spark

    @cached_property
    def transport(self) -> "Transport":
        from airflow_spatial_skew.spark.internals import temporary_folder
        from airflow_spatial_skew.spark.shuffle import Transport

        if not self.passes_rows_in_files:
            return Transport()
        in_memory = self._scratch(_SHARED_MEMORY) if os.access(_SHARED_MEMORY, os.W_OK) else None
        return Transport(self._scratch(temporary_folder(self.context)), in_memory)

    @property
    def passes_rows_in_files(self) -> bool:
        """Only on one machine, and not where Spark would encrypt them."""
        is_encrypted = self.context.getConf().get("spark.io.encryption.enabled", "").lower() == "true"
        is_allowed = settings.is_on(self.setting(settings.LOCAL_FILES)) and not is_encrypted
        return is_allowed and settings.is_local(self.context.master or "")

    def keep_files_for(self, rows: "RDD[Any]") -> None:
        """For rows that may be read after the job has ended."""

    def _scratch(self, parent: str) -> str:
        """The JVM deletes it if we are killed, and the next run if both are."""
        from airflow_spatial_skew.spark.internals import delete_at_exit

        folder = str(self.cleanup.enter_context(private_folder(parent)))
        delete_at_exit(self.context, folder)
        return folder

    @property
    def recorded_settings(self) -> dict[str, str]:
        every = dict(self.context.getConf().getAll()) | dict(self.conf)
        safe = (key for key in sorted(every) if not re.search(SECRET_KEYS, key))
        return {key: every[key] for key in safe if _RECORDED_SETTINGS.match(key)}

    def needs_spark_writer(self, output: Output) -> bool:
        return not self.direct or output.is_for_spark

    def jars_for(self, inputs: Iterable[Input | SessionTable], output: Output | None = None) -> frozenset[Jar]:
        writing = frozenset[Jar](["iceberg"] if output and self.needs_spark_writer(output) else [])
        return writing.union(*(each.jars(self) for each in inputs))
