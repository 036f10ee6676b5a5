"""The settings with which our own Spark applications start."""

import re
from collections.abc import Collection, Mapping

from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.spark.settings import PACKAGES, TIME_ZONE, Jar, cluster_defaults, is_local
from airflow_spatial_skew.spark.worker import usable_memory
from airflow_spatial_skew.tables.catalog import SECRET_KEYS, CatalogSpec
from airflow_spatial_skew.tables.spark_catalog import catalog_settings, packages_for

SESSION_DEFAULTS = {
    TIME_ZONE: "UTC",
    "spark.sql.geospatial.enabled": "true",
    # On Spark 4.1, Sedona's broadcast join throws unless its jar is on the JVM's own class path.
    "sedona.join.autoBroadcastJoinThreshold": "-1",
}
_ICEBERG_EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
_ENCRYPTION = re.compile(r"spark\..*(encryption|crypto|ssl).*", re.IGNORECASE)
_QUICK_COMPILER = "-XX:TieredStopAtLevel=1"
_HOT_CODE_ONLY = (
    "-XX:Tier4InvocationThreshold=200000 -XX:Tier4MinInvocationThreshold=20000 "
    "-XX:Tier4CompileThreshold=600000 -XX:Tier4BackEdgeThreshold=1000000"
)
"""About 30 times Java's own. Code that runs for each row soon passes them, and code that plans a query never does."""
_LISTS = {"spark.jars.packages": ",", "spark.sql.extensions": ",", "spark.kryo.registrator": ","}
_LISTS |= {"spark.driver.extraJavaOptions": " ", "spark.executor.extraJavaOptions": " "}


def choose_master(catalog: CatalogSpec, asked: str | None, option: str) -> str:
    if asked and asked.startswith("sc://"):
        raise BadInput("Spark Connect cannot run this: it has no RDDs. Name the cluster's master instead.")
    if asked or catalog.is_local:
        return asked or "local[*]"
    raise BadInput(
        f"Catalog {catalog.name} is remote and no Spark cluster was named, so all its data would pass through this "
        f"machine. Name a cluster with {option}, or ask for the master local[*]."
    )


def launch_settings(
    catalog: CatalogSpec, jars: Collection[Jar], master: str, conf: Mapping[str, str]
) -> dict[str, str]:
    """What must be set before the JVM starts, under the user's own `conf`. None of it is secret."""
    settings = {
        "spark.redaction.regex": SECRET_KEYS,
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "WARN",
        "spark.buffer.size": str(1 << 20),
    }
    if is_local(master):
        settings |= _one_machine()
    theirs = cluster_defaults() | dict(conf)
    # A JVM that only schedules and passes bytes on never earns back the optimising compiler's time. Ciphers need it.
    is_plain = not jars and not any(_ENCRYPTION.fullmatch(key) and theirs[key].lower() == "true" for key in theirs)
    options = [_QUICK_COMPILER if is_plain else _HOT_CODE_ONLY, *(["-Djts.relate=ng"] if "sedona" in jars else [])]
    settings |= {f"spark.{part}.extraJavaOptions": " ".join(options) for part in ("driver", "executor")}
    if "sedona" in jars:
        settings |= _SEDONA
    if "views" in jars:
        settings["spark.sql.extensions"] += f",{_ICEBERG_EXTENSIONS}"
    if "iceberg" in jars:
        catalog_settings(catalog)  # What cannot be translated is refused before anything is submitted.
    if jars and (packages := conf[PACKAGES] if PACKAGES in conf else ",".join(packages_for(catalog, jars, conf))):
        settings["spark.jars.packages"] = packages
    # Ours are added to the user's or the cluster's, whose extensions may be what applies a row filter.
    both = {key for key in _LISTS if key in settings and theirs.get(key)}
    merged = {key: _LISTS[key].join([settings[key], theirs[key]]) for key in both}
    merged |= {key: settings[key] for key in _LISTS if key in settings.keys() - both}
    return settings | dict(conf) | merged


def _one_machine() -> dict[str, str]:
    return {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": f"{max(usable_memory() // 3 >> 20, 1024)}m",
        "spark.ui.enabled": "false",
        "spark.shuffle.compress": "false",
    }


_SEDONA = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.sedona.core.serde.SedonaKryoRegistrator",
    "spark.sql.extensions": "org.apache.sedona.sql.SedonaSqlExtensions",
    "spark.executorEnv.SCARF_NO_ANALYTICS": "true",
    "spark.yarn.appMasterEnv.SCARF_NO_ANALYTICS": "true",
    "spark.kubernetes.driverEnv.SCARF_NO_ANALYTICS": "true",
}
