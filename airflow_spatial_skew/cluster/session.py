"""Starting Spark, and making sense of its failures."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from airflow_spatial_skew.cluster.settings import DRIVER_ENVIRONMENT, is_local
from airflow_spatial_skew.model.errors import BadInput, SpatialSkewError

if TYPE_CHECKING:
    from pyspark import SparkContext

_OUR_ERROR = re.compile(r"airflow_spatial_skew\.model\.errors\.(BadInput|SpatialSkewError): (.*)")
_SQL_FAULTS = ("AnalysisException", "ParseException")


def require_local_spark() -> None:
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise SpatialSkewError("Spark needs Java 17 or 21: run `apt install default-jre-headless`, or set JAVA_HOME.")
    if not ((find_spec("numba") and find_spec("pyspark.core")) or os.environ.get("SPARK_HOME")):
        raise SpatialSkewError("Running Spark here needs the spark extra: pip install 'airflow-spatial-skew[spark]'.")


def start_context(master: str | None, settings: Mapping[str, str]) -> "SparkContext":
    """Only the core of Spark: its SQL engine takes seconds more, and many jobs never use it.

    Without a master, spark-submit has already started the JVM with all its settings.
    """
    from pyspark import SparkConf, SparkContext

    if master is None:
        return SparkContext.getOrCreate()
    require_local_spark()
    os.environ.update(DRIVER_ENVIRONMENT)
    if is_local(master):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", settings.get("spark.pyspark.python", sys.executable))
    return SparkContext.getOrCreate(
        SparkConf().setAppName("spatial-skew").setMaster(master).setAll([*settings.items()])
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise our own error where Spark wraps it, or the user's SQL, in a stack trace."""
    try:
        yield
    except SpatialSkewError:
        raise
    except Exception as error:
        if ours := _OUR_ERROR.search(str(error)):
            raise (BadInput if ours[1] == "BadInput" else SpatialSkewError)(ours[2]) from None
        if type(error).__name__ in _SQL_FAULTS:
            raise BadInput(f"Spark refused the query: {str(error).strip().splitlines()[0]}") from None
        raise
