"""Java's class data sharing: a JVM maps the classes that an earlier one saved, and starts in half the time."""

import os
import shlex
from hashlib import sha256
from pathlib import Path

from airflow_spatial_skew.spark.java import java_command
from airflow_spatial_skew.spark.settings import spark_home

SWITCH = "SPATIAL_SKEW_CLASS_ARCHIVE"
"""Set it to false, and none is saved."""
_CLASS_PATH_FOLDERS = ("SPARK_CONF_DIR", "HADOOP_CONF_DIR", "YARN_CONF_DIR", "SPARK_DIST_CLASSPATH")


def archive_path(with_sedona: bool) -> Path | None:
    """For this Java and Spark. None if the class path has a folder of settings, with which Java saves nothing."""
    java, home = java_command(), spark_home()
    if not (java and home) or any(map(os.environ.get, _CLASS_PATH_FOLDERS)) or any(home.glob("conf/*")):
        return None
    files = [Path(java).resolve(), *home.glob("jars/spark-core_*")]
    version = sha256(repr([(str(file), file.stat().st_mtime) for file in files]).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return cache / "airflow_spatial_skew/classes" / f"{version}-{'sedona' if with_sedona else 'core'}.jsa"


def saved_archive() -> Path | None:
    """The one with Sedona's classes has the other's too."""
    return next((path for path in map(archive_path, (True, False)) if path and os.access(path, os.R_OK)), None)


def archive_environment() -> dict[str, str]:
    """For the JVM that spark-submit starts on this machine. Java checks the archive, and ignores a stale one."""
    given = os.environ.get("SPARK_SUBMIT_OPTS", "")
    if "Archive" in given or "-Xshare" in given or not (path := saved_archive()):
        return {}
    return {"SPARK_SUBMIT_OPTS": f"{shlex.quote(f'-XX:SharedArchiveFile={path}')} -Xlog:cds*=off {given}".strip()}
