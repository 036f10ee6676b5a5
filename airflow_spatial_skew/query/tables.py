"""The catalog's tables that a query's text names, and their pinned snapshots. It needs no Spark."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlglot
from sqlglot import exp

from airflow_spatial_skew.errors import BadInput, choices
from airflow_spatial_skew.tables.catalog import Lake
from airflow_spatial_skew.tables.iceberg_input import IcebergInput
from airflow_spatial_skew.tables.writing import is_audited


@dataclass(frozen=True)
class NamedTables:
    sql: str
    pinned: Mapping[str, IcebergInput]
    ends: Sequence[tuple[int, str]]
    """Where each mention of a pinned table ends in the text."""
    are_all: bool
    """Whether the query reads nothing else, such as a view."""
    has_join: bool
    """Whether its text shows one."""

    @classmethod
    def of(cls, lake: Lake, sql: str, snapshots: Sequence[str]) -> "NamedTables":
        """A table that the query reads at a version of its own is not pinned."""
        wanted = {name.strip(): version.strip() for name, _, version in (each.rpartition("=") for each in snapshots)}
        tree = _parsed(sql)
        mentions = None if tree is None else _mentions(tree, lake.spec.name)
        pinned = {}
        for name in dict.fromkeys(name for _, name in mentions or ()):
            if name in wanted or _is_pinned(lake, name):
                pinned[name] = IcebergInput.pin(lake, name, wanted.get(name))
        for name in wanted.keys() - pinned.keys():
            raise BadInput(
                f"snapshots names {name!r}, which the query does not read at its current snapshot. "
                f"{choices(name, pinned)} Write each as namespace.table=ID."
            )
        ends = sorted(mention for mention in mentions or () if mention[1] in pinned)
        return cls(
            sql, pinned, ends, len(ends) == len(mentions or [None]), bool(tree and tree.find(exp.Join, exp.Exists))
        )

    @property
    def snapshots(self) -> list[str]:
        return [f"{name}={each.version}" for name, each in self.pinned.items()]

    @property
    def pinned_sql(self) -> str:
        """Time travel hides a column added since the last snapshot, so such a table gets it only if it moves on."""
        text = self.sql
        for end, name in reversed(self.ends):
            table, snapshot = self.pinned[name].table, self.pinned[name].snapshot
            if snapshot and (
                snapshot.schema_id == table.metadata.current_schema_id or snapshot != table.current_snapshot()
            ):
                text = f"{text[:end]} VERSION AS OF {snapshot.snapshot_id}{text[end:]}"
        return text


def _is_pinned(lake: Lake, name: str) -> bool:
    """In a table under write-audit-publish, the session chooses the branch."""
    with suppress(BadInput):
        return "/" not in name and (table := lake.find(name)) is not None and not is_audited(table)
    return False


def _parsed(sql: str) -> exp.Expr | None:
    """None if only Spark can parse the text."""
    try:
        return sqlglot.parse_one(sql, "spark")
    except (sqlglot.ParseError, sqlglot.TokenError):
        return None


def _mentions(tree: exp.Expr, catalog: str) -> list[tuple[int, str]]:
    found = []
    for table in tree.find_all(exp.Table):
        parts = table.parts
        if len(parts) > 1 and "end" in parts[-1].meta and not table.args.get("version"):
            names = [part.name for part in parts]
            found.append((parts[-1].meta["end"] + 1, ".".join(names[len(names) > 2 and names[0] == catalog :])))
    return found
