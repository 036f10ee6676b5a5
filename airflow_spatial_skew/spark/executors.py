"""Starting our Python workers before their first task, and finding what the executors lack."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from airflow_spatial_skew.spark.records import PREPARES_A_JOIN

if TYPE_CHECKING:
    from pyspark import SparkContext

EXECUTOR_MODULES = (
    "numpy",
    "pyarrow",
    "shapely",
    "numba",
    "geoarrow",
    "pydantic",
    "pandas",
    "pyiceberg",
    "msgspec",
    "sqlalchemy",
    "sqlglot",
)
_started: "WeakKeyDictionary[SparkContext, Future[str]]" = WeakKeyDictionary()


def start_workers(context: "SparkContext", load: str) -> Future[str]:
    """`missing_on_executors` in the background, once for each application."""
    properties = {key: context.getLocalProperty(key) for key in ("spark.scheduler.pool", "spark.jobGroup.id")}

    def run() -> str:
        for key, value in (properties | {"callSite.long": PREPARES_A_JOIN}).items():
            context.setLocalProperty(key, value)  # type: ignore[arg-type]
        return missing_on_executors(context, load=load)

    earlier = _started.get(context)
    if earlier is None or (earlier.done() and earlier.exception()):
        thread = ThreadPoolExecutor(1)
        _started[context] = thread.submit(run)
        thread.shutdown(wait=False)
    return _started[context]


def missing_on_executors(context: "SparkContext", modules: tuple[str, ...] = EXECUTOR_MODULES, load: str = "") -> str:
    """If nothing is, a worker on each core calls the function that `load` names."""
    from airflow_spatial_skew.spark.internals import with_own_workers

    def probe(_: object) -> list[str]:  # It is sent whole, and must not need this package.
        from importlib.util import find_spec
        from pkgutil import resolve_name

        missing = [name for name in modules if find_spec(name) is None]
        if load and not missing:
            resolve_name(load)()
        return missing

    tasks = context.defaultParallelism if load else 1
    try:
        found = with_own_workers(context).parallelize(range(tasks), tasks).flatMap(probe).collect()
    except Exception as error:
        if "Cannot run program" in str(error) or "PYTHON_VERSION_MISMATCH" in str(error):
            return f"Python {sys.version_info.major}.{sys.version_info.minor}"
        raise
    return ", ".join(dict.fromkeys(found))
