"""Arrow tables from task to task, through Spark's shuffle."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark import RDD

from airflow_spatial_skew.cluster.worker import physical_memory
from airflow_spatial_skew.tables.arrow import from_bytes, to_bytes

T = TypeVar("T")

HELD_BYTES = 256 << 20
"""What a task keeps in memory of the rows sent to it. The rest waits on its disk."""
SMALL_BYTES = 1 << 16
RESERVED_BYTES = 2 << 30

Parcel = bytes | tuple[str, int, int]
"""A table itself, or some rows of a file."""


@dataclass(frozen=True)
class Post:
    folder: str | None = None
    """Set if all tasks run on one machine. Rows then stay in files there, and only their addresses are shuffled."""
    memory_folder: str | None = None
    """Used instead for up to a quarter of the memory. Flushing gigabytes to a disk stalls every task."""

    def pack(self, table: pa.Table) -> Parcel:
        return self.pack_runs(table, [0, table.num_rows])[0]

    def pack_runs(self, table: pa.Table, bounds: Sequence[int]) -> list[Parcel]:
        if self.folder is None or table.nbytes < SMALL_BYTES:
            return [to_bytes(table[start:stop]) for start, stop in pairwise(bounds)]
        room = shutil.disk_usage(self.memory_folder) if self.memory_folder else None
        fits = room and room.used < physical_memory() / 4 and room.free > RESERVED_BYTES
        path = f"{self.memory_folder if fits else self.folder}/{uuid4().hex}"
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return [(path, int(start), int(stop)) for start, stop in pairwise(bounds)]

    def scatter(self, table: pa.Table, slots: NDArray[np.integer]) -> Iterator[tuple[int, Parcel]]:
        order = np.argsort(slots, kind="stable")
        used, starts = np.unique(slots[order], return_index=True)
        return zip(used.tolist(), self.pack_runs(table.take(order), [*starts, len(order)]), strict=True)


def unpack(parcel: Parcel) -> pa.Table:
    if isinstance(parcel, bytes):
        return from_bytes(parcel)
    path, start, stop = parcel
    with pa.memory_map(path) as file:
        return from_bytes(file.read_buffer())[start:stop]


def receive(parcels: Iterable[tuple[T, Parcel]]) -> list[tuple[T, pa.Table]]:
    """All of a task's parcels, with their labels, in bounded memory."""
    tables, spilled, held = [], [], 0
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "spill").open("wb") as spill:
        for label, parcel in parcels:
            held += len(parcel)
            if isinstance(parcel, bytes) and held > HELD_BYTES:
                spilled.append((label, spill.tell(), spill.write(parcel)))
            else:
                tables.append((label, unpack(parcel)))
        spill.flush()
        if spilled:  # The mapping outlives the file's name.
            with pa.memory_map(spill.name) as file:
                data = file.read_buffer()
            tables += [(label, from_bytes(data.slice(start, size))) for label, start, size in spilled]
    return tables


def shuffle(addressed: "RDD[tuple[int, T]]", slots: int) -> "RDD[T]":
    """Slot n becomes partition n. Hashing would make slots collide, and undo a plan's balance."""
    return addressed.partitionBy(slots, int).values()
