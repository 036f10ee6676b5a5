"""Folders of rows that outlive their job, since a DataFrame that it returned still reads them."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from typing import Any

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext

from airflow_spatial_skew.spark.internals import temporary_folder, weak_reference

_lent: dict[str, "LentFolder"] = {}


@dataclass(frozen=True)
class LentFolder:
    """Like Spark's own shuffle files, it can go once the JVM has collected the RDDs that read it.

    The next folder's creation removes it then, and the JVM's end at the latest.
    """

    path: str
    job: "weakref.ref[Any]"
    readers: list[Any] = field(default_factory=list)

    @classmethod
    def new(cls, context: SparkContext, job: object) -> "LentFolder":
        for old in list(_lent.values()):
            if old.job() is None and not any(map(_is_alive, old.readers)):
                shutil.rmtree(old.path, ignore_errors=True)
                _lent.pop(old.path, None)
        folder = cls(tempfile.mkdtemp(prefix="spatial-skew-rows-", dir=temporary_folder(context)), weakref.ref(job))
        return _lent.setdefault(folder.path, folder)

    def keep_for(self, rows: "RDD[Any]") -> None:
        self.readers.append(weak_reference(rows))


def _is_alive(reference: Any) -> bool:
    try:
        return reference.get() is not None
    except (Py4JError, OSError):  # That JVM has ended.
        return False
