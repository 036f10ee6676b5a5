"""Arrow tables from task to task, through Spark's shuffle."""

import pickle
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import RDD, SparkContext

from airflow_spatial_skew.arrow import from_bytes, to_bytes
from airflow_spatial_skew.spark.internals import partitioned_bytes, with_own_workers
from airflow_spatial_skew.spark.worker import hasten_later_tasks, scratch_folder, usable_memory

T = TypeVar("T")

HELD_BYTES = 256 << 20
"""What a task keeps in memory of the rows sent to it. The rest waits on its disk."""
SMALL_BYTES = 1 << 16
RESERVED_BYTES = 2 << 30

Block = bytes | tuple[str, int, int]
"""A table itself, or some rows of a file."""

_task_number = 0


@dataclass(frozen=True)
class Transport:
    folder: str | None = None
    """Set if all tasks run on one machine. Rows then stay in files there, and only their addresses are shuffled."""
    memory_folder: str | None = None
    """Used instead for up to a quarter of the memory. Flushing gigabytes to a disk stalls every task."""

    def pack(self, table: pa.Table) -> Block:
        return self.pack_runs(table, [0, table.num_rows])[0]

    def pack_runs(self, table: pa.Table, bounds: Sequence[int]) -> list[Block]:
        if self.folder is None or table.nbytes < SMALL_BYTES:
            return [to_bytes(table[start:stop]) for start, stop in pairwise(bounds)]
        room = shutil.disk_usage(self.memory_folder) if self.memory_folder else None
        fits = room and room.used < usable_memory() / 4 and room.free > RESERVED_BYTES
        path = f"{self.memory_folder if fits else self.folder}/{uuid4().hex}"
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return [(path, int(start), int(stop)) for start, stop in pairwise(bounds)]

    def scatter(self, table: pa.Table, slots: NDArray[np.integer]) -> Iterator[tuple[int, Block]]:
        order = np.argsort(slots, kind="stable")
        used, starts = np.unique(slots[order], return_index=True)
        return zip(used.tolist(), self.pack_runs(table.take(order), [*starts, len(order)]), strict=True)


def unpack(block: Block) -> pa.Table:
    if isinstance(block, bytes):
        return from_bytes(block)
    path, start, stop = block
    with pa.memory_map(path) as file:
        return from_bytes(file.read_buffer())[start:stop]


def receive(blocks: Iterable[tuple[T, Block]]) -> list[tuple[T, pa.Table]]:
    """All of a task's blocks, with their labels, in bounded memory."""
    tables, spilled, held = [], [], 0
    with tempfile.NamedTemporaryFile(dir=scratch_folder()) as spill:
        for label, block in blocks:
            held += len(block)
            if isinstance(block, bytes) and held > HELD_BYTES:
                spilled.append((label, spill.tell(), spill.write(block)))
            else:
                tables.append((label, unpack(block)))
        spill.flush()
        if spilled:  # The mapping outlives the file's name.
            with pa.memory_map(spill.name) as file:
                data = file.read_buffer()
            tables += [(label, from_bytes(data.slice(start, size))) for label, start, size in spilled]
    return tables


def shuffle(addressed: "RDD[tuple[int, T]]", slots: int) -> "RDD[T]":
    """Slot n becomes partition n. Hashing would make slots collide, and undo a plan's balance."""

    def values(number: int, items: Iterable[bytes]) -> Iterator[T]:
        _begin_task(number)
        return map(pickle.loads, items)

    pickled = addressed.map(lambda pair: (int(pair[0]), pickle.dumps(pair[1], pickle.HIGHEST_PROTOCOL)))
    return partitioned_bytes(pickled, slots).mapPartitionsWithIndex(values)


@dataclass(frozen=True)
class Pass(Generic[T]):
    """Tasks that read a source. `as_rdd` makes them runnable."""

    inputs: "RDD[Any] | list[Any]"
    """A list has one item for each task."""
    run: Callable[[int, Iterator[Any]], Iterable[T]]
    """Gets a task's number in the pass, and its inputs. Spark replaces a worker that leaves any of them unread."""


def together(context: SparkContext, *passes: Pass[T]) -> Pass[T]:
    """One stage for all. A union of their results would need a second Python process in every task."""
    context = with_own_workers(context)
    given, runs = [each.inputs for each in passes], [each.run for each in passes]
    inputs = [each if isinstance(each, RDD) else context.parallelize(each, len(each)) for each in given]
    firsts = [0, *accumulate(rdd.getNumPartitions() for rdd in inputs)]

    def run(number: int, items: Iterator[Any]) -> Iterable[T]:
        at = bisect_right(firsts, number) - 1
        return runs[at](number - firsts[at], items)

    return Pass(context.union(inputs) if len(inputs) > 1 else inputs[0], run)


def as_rdd(context: SparkContext, *passes: Pass[T]) -> "RDD[T]":
    whole = together(context, *passes)
    inputs, work = whole.inputs, whole.run
    assert isinstance(inputs, RDD)

    def run(number: int, items: Iterable[Any]) -> Iterable[T]:
        _begin_task(number)
        return work(number, iter(items))

    return inputs.mapPartitionsWithIndex(run)


def _begin_task(number: int) -> None:
    global _task_number
    _task_number = number
    hasten_later_tasks()


def task_number() -> int:
    """The partition that this worker is computing. After a user's union or coalesce, Spark's task has another id."""
    return _task_number
