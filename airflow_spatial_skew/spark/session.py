"""Starting Spark, and making sense of its failures."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZipFile

from airflow_spatial_skew.errors import BadInput, SpatialSkewError
from airflow_spatial_skew.spark import java
from airflow_spatial_skew.spark.class_archive import archive_environment
from airflow_spatial_skew.spark.settings import DRIVER_ENVIRONMENT, is_local, spark_home

if TYPE_CHECKING:
    from pyspark import SparkContext

_ARCHIVE = "airflow_spatial_skew.zip"
_OUR_ERROR = re.compile(r"airflow_spatial_skew\.errors\.(BadInput|SpatialSkewError): (.*)")
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded|database or disk is full")
_SQL_FAULTS = ("AnalysisException", "ParseException")


def require_local_spark() -> None:
    if not java.java_command():
        raise SpatialSkewError(f"Spark needs Java. {java.REMEDY}")
    java.choose_java()
    if not (spark_home() and find_spec("numba")):
        raise SpatialSkewError("Running Spark here needs more packages: install this one again with the extra [spark].")


def refuse_spark_connect(spark: object) -> None:
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise BadInput("Spark Connect cannot run this: it has no RDDs. Use spark-submit, or a classic Spark session.")


def zip_package(folder: Path) -> str:
    """Our own code, for executors."""
    package, path = Path(__file__).parents[1], folder / _ARCHIVE
    with ZipFile(path, "w") as archive:
        for source in sorted(package.rglob("*.py")):
            archive.write(source, source.relative_to(package.parent))
    return str(path)


def start_context(master: str | None, settings: Mapping[str, str]) -> "SparkContext":
    """Only the core of Spark: its SQL engine takes seconds more, and many jobs never use it.

    Without a master, spark-submit has already started the JVM with all its settings.
    """
    if master is not None:
        require_local_spark()
    import pyspark
    from pyspark import SparkConf, SparkContext

    from airflow_spatial_skew.spark.internals import stop_at_exit

    if pyspark.__version__.startswith("3.") and sys.version_info >= (3, 14):
        raise BadInput("PySpark 3 crashes on Python 3.14 and later. Use Python 3.11 with it, or Spark 4.")
    if master is None:
        return SparkContext.getOrCreate()
    os.environ.update(DRIVER_ENVIRONMENT | archive_environment())
    if is_local(master):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    if python := settings.get("spark.pyspark.python", sys.executable if is_local(master) else None):
        os.environ["PYSPARK_PYTHON"] = python
    conf = SparkConf().setAppName("spatial-skew").setMaster(master).setAll([*settings.items()])
    context = SparkContext.getOrCreate(conf)
    if not is_local(master):
        stop_at_exit(context)
    return context


def quieten_query_errors() -> None:
    """PySpark 4 logs a faulty query's whole Java stack before it raises, which buries our own message."""
    with suppress(ImportError):
        from pyspark.logger import PySparkLogger

        PySparkLogger.getLogger("SQLQueryContextLogger").disabled = True


def ship_code(context: "SparkContext") -> None:
    """Executors need our requirements, but not this package. Under our operators, spark-submit has shipped it."""
    from airflow_spatial_skew.spark.internals import temporary_folder

    shipped = [*context.listFiles, *context.getConf().get("spark.submit.pyFiles", "").split(",")]
    is_zipped = not Path(__file__).exists()  # Then it came with the application, under whatever name.
    if not (is_local(context.master or "") or is_zipped or any(file.endswith(_ARCHIVE) for file in shipped)):
        context.addPyFile(zip_package(Path(temporary_folder(context))))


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
        if full := _DISK_FULL.search(str(error)):
            raise SpatialSkewError(
                f"A disk is full ({full[0]}), and no table was left half written. Free space where the tables are "
                "stored and in Spark's local folders (spark.local.dir), and run again."
            ) from None
        if type(error).__name__ in _SQL_FAULTS:
            raise BadInput(f"Spark refused the query: {str(error).strip().splitlines()[0]}") from None
        raise
