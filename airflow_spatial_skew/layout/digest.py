"""A fingerprint of rows that no order or grouping changes."""

from collections.abc import Iterable
from typing import NamedTuple

import duckdb
import pyarrow as pa


class Digest(NamedTuple):
    rows: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, tables: Iterable[pa.Table]) -> "Digest":
        """Every value of every column counts, and so does the number of equal rows."""
        parts = []
        with duckdb.connect(config={"threads": 1}) as database:
            for table in tables:
                names = [f"c{at}" for at in range(table.num_columns)]
                found = database.from_arrow(table.rename_columns(names))
                parts += found.aggregate(f"count(*), coalesce(sum(hash({', '.join(names)})), 0)").fetchall()
        return cls.total(cls(*part) for part in parts)

    @classmethod
    def total(cls, parts: Iterable["Digest"]) -> "Digest":
        return cls(*map(sum, zip(*parts, strict=True)))
