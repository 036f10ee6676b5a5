"""The machine and the process that a Spark task runs in."""

import gc
import os
import sys
from pathlib import Path
from zipimport import zipimporter

OWN_WORKER = "SPATIAL_SKEW_OWN_WORKER"
ENVIRONMENT = {
    OWN_WORKER: "1",
    # One thread a task, and an allocator that keeps what it frees: page faults were a fifth of the time.
    "OPENBLAS_NUM_THREADS": "1",
    "MIMALLOC_PURGE_DELAY": "120000",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
}
"""Of the Python workers that run our tasks. Spark keeps them apart from those that run a user's code."""
_USUAL_THRESHOLD = gc.get_threshold()[0]


def collect_garbage_seldom() -> None:
    """In a process of our own. By default, a tenth of its imports' time goes to searching them for garbage."""
    gc.set_threshold(100_000)


if OWN_WORKER in os.environ:
    collect_garbage_seldom()


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's, or the lowest limit of this process's control groups, as in a container."""
    limits, groups = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controllers / folder / name for folder in (own, *own.parents))
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


def scratch_folder() -> str | None:
    """Where Spark has told a task to spill. None outside a task."""
    folders = [each for each in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if os.access(each, os.W_OK)]
    return folders[os.getpid() % len(folders)] if folders else None


def hasten_later_tasks() -> None:
    """Call it in a task, to spare this worker chores that PySpark repeats for every task."""
    if OWN_WORKER in os.environ:
        gc.set_threshold(_USUAL_THRESHOLD)  # A task's garbage can hold large arrays.
        _stop_rereading_archives()
        if _freeze_survivors not in gc.callbacks:
            gc.callbacks.append(_freeze_survivors)


def _freeze_survivors(phase: str, collection: dict[str, int]) -> None:
    """After each task, PySpark searches every loaded module for garbage: 0.2 s. What outlives ours is left out."""
    if phase == "stop" and collection["generation"] == 2 and sys.modules["pyspark"].TaskContext.get() is None:
        gc.callbacks.remove(_freeze_survivors)
        gc.freeze()


def _stop_rereading_archives() -> None:
    """Before each task, PySpark has Python list Spark's archives and every jar again: up to 0.5 s.

    They cannot change while the application runs. A user's own Python archives are left alone.
    """
    for importer in list(sys.path_importer_cache.values()):
        if isinstance(importer, zipimporter):
            name = Path(importer.archive).name
            if name.startswith(("pyspark.zip", "py4j-")) or name.endswith(".jar"):
                vars(importer)["invalidate_caches"] = lambda: None
