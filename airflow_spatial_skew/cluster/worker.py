"""The machine and the process that a Spark task runs in."""

import os
import sys
from pathlib import Path
from zipimport import zipimporter

_SPARK_ARCHIVES = ("pyspark.zip", "py4j-", "spark-core")


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def is_spark_archive(path: str) -> bool:
    return Path(path).name.startswith(_SPARK_ARCHIVES)


def stop_rereading_spark_archives() -> None:
    """Before each task, PySpark has Python list its archives and every jar again: up to 0.5 s. They never change."""
    for importer in list(sys.path_importer_cache.values()):
        if isinstance(importer, zipimporter) and (
            is_spark_archive(importer.archive) or importer.archive.endswith(".jar")
        ):
            vars(importer)["invalidate_caches"] = lambda: None
