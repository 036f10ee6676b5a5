"""A job inside a Spark session that someone else set up: a platform's, as on Databricks, or a user's own."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from py4j.protocol import Py4JError
from pyiceberg.table import Table
from pyiceberg.utils.config import Config
from pyspark import RDD, SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.runtime.lent_folders import LentFolder
from airflow_spatial_skew.spark import settings
from airflow_spatial_skew.spark.session import refuse_spark_connect, ship_code
from airflow_spatial_skew.spark.shuffle import Transport
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake
from airflow_spatial_skew.tables.java_table import JavaTable
from airflow_spatial_skew.tables.spark_catalog import catalog_from_spark


@dataclass
class HostedJob(Job):
    """Tasks read a table's files only where the session's own plan shows that no row filter or mask is bypassed."""

    master: str | None = None
    session: SparkSession = field(default_factory=lambda: SparkSession.builder.getOrCreate())
    returns_rows: bool = True
    """As a DataFrame, which outlives the job."""
    owns_session = False

    def setting(self, key: str) -> str | None:
        if key.startswith("spark.spatial_skew.") and key in self.conf:
            return self.conf[key]
        return self.spark.conf.get(key) if key == settings.TIME_ZONE else self.spark.conf.get(key, None)

    @cached_property
    def spark(self) -> SparkSession:
        refuse_spark_connect(self.session)
        return self.session

    @cached_property
    def context(self) -> SparkContext:
        ship_code(self.spark.sparkContext)
        return self.spark.sparkContext

    @cached_property
    def transport(self) -> Transport:
        if not (self.returns_rows and self.passes_rows_in_files):
            return super().transport
        return Transport(self._folder.path)

    @cached_property
    def _folder(self) -> LentFolder:
        return LentFolder.new(self.context, self)

    def keep_files_for(self, rows: "RDD[Any]") -> None:
        if self.returns_rows and self.transport.folder:
            self._folder.keep_for(rows)


class SessionLake(Lake):
    """Read-only, through the session itself, which needs no second description of the catalog."""

    def __init__(self, spark: SparkSession, catalog: str, state_namespace: str | None = None) -> None:
        super().__init__(CatalogSpec(name=catalog, properties={}), state_namespace)
        self.spark = spark

    def find(self, name: str) -> Table | None:
        try:
            return JavaTable.load(self.spark, self.spec.name, name).table
        except (Py4JError, PySparkException, TypeError):  # It is missing or forbidden, or the catalog is not Iceberg's.
            return None


def catalog_of(spark: SparkSession, name: str | None) -> CatalogSpec:
    """The session's Iceberg catalog, for PyIceberg. PyIceberg's own configuration of that name comes first."""
    refuse_spark_connect(spark)
    name = name or spark.catalog.currentCatalog()
    if Config().get_catalog_config(name):
        return CatalogSpec.named(name)
    prefix = f"spark.sql.catalog.{name}."
    # SET would redact the values, so it supplies only the keys.
    keys = (row.key for row in spark.sql("SET").collect() if row.key.startswith(prefix))
    return catalog_from_spark(name, {key.removeprefix(prefix): str(spark.conf.get(key)) for key in keys})
