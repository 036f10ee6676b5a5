"""What a layout adds to a table: columns, a partition field, and one property that finds them by field id."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from pyiceberg.table import Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.types import FloatType, IcebergType, IntegerType, LongType

from airflow_spatial_skew.geometry.column import GeometryColumn
from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.tables.scan import arrow_schema

PROPERTY = "spatial-skew.layout"
METRICS = "write.metadata.metrics.column."
FORMAT = 1
PREFIX = "layout_"
BOX = ("xmin", "ymin", "xmax", "ymax")
NO_SHAPE = 0
"""The cell of rows whose geometry is null, empty or not finite."""

_TYPES: dict[str, IcebergType] = {"cell": LongType(), "version": IntegerType()}
_TYPES |= dict.fromkeys(BOX, FloatType()) | {"vertices": IntegerType()}


@dataclass(frozen=True)
class Layout:
    metadata: TableMetadata
    version: int
    """The mapping that new rows are placed by."""
    geometry_ids: tuple[int, ...]
    ids: Mapping[str, int]
    """The field id of each of our columns, by its role."""

    @classmethod
    def of(cls, metadata: TableMetadata) -> "Layout | None":
        """None also once a column that the layout needs has been dropped."""
        if PROPERTY not in metadata.properties:
            return None
        stored = json.loads(metadata.properties[PROPERTY])
        if stored["format"] > FORMAT:
            raise BadInput(f"The table's layout has format {stored['format']}. Upgrade airflow-spatial-skew.")
        present = {field.field_id for field in metadata.schema().fields}
        ids = {role: field_id for role, field_id in stored["columns"].items() if field_id in present}
        whole = ids.keys() >= _TYPES.keys() - {"vertices"} and present >= set(stored["geometry"])
        return cls(metadata, stored["version"], tuple(stored["geometry"]), ids) if whole else None

    @cached_property
    def names(self) -> dict[str, str]:
        return {role: self.metadata.schema().find_field(field_id).name for role, field_id in self.ids.items()}

    def is_bookkeeping(self, column: str) -> bool:
        """For a column of new rows. Their source may count vertices even if this table does not."""
        if column == PREFIX + "vertices" and column not in (field.name for field in self.metadata.schema().fields):
            return True
        return column.lower() in (name.lower() for name in self.names.values())

    def geometry(self, owner: str) -> GeometryColumn:
        return geometry_by_ids(owner, self.metadata, self.geometry_ids)

    @cached_property
    def marker(self) -> str:
        """A part of the name of every file that we write.

        Other writers copy our columns along with a row, even when they change its geometry, but they name files
        themselves. Unlike a snapshot's stamp, a name outlives the expiry of snapshots.
        """
        described = (str(self.metadata.table_uuid), self.geometry_ids, [self.ids[side] for side in BOX])
        return f"-layout{sha256(repr(described).encode()).hexdigest()[:12]}"


def geometry_by_ids(owner: str, metadata: TableMetadata, ids: Sequence[int]) -> GeometryColumn:
    names = {field.field_id: field.name for field in metadata.schema().fields}
    if not names.keys() >= set(ids):
        raise BadInput(f"{owner} no longer has the geometry column of that mapping. Build a new mapping.")
    return GeometryColumn.find(owner, arrow_schema(metadata.schema()), ",".join(names[each] for each in ids), {})


def additions(owner: str, metadata: TableMetadata, vertex_counts: bool) -> tuple[list[str], list[str]]:
    """The columns and the partition fields that the table still lacks."""
    layout = Layout.of(metadata)
    have = layout.ids if layout else {}
    columns = [PREFIX + role for role in _TYPES if role not in have and (vertex_counts or role != "vertices")]
    if taken := [field.name for field in metadata.schema().fields if field.name.lower() in columns]:
        raise BadInput(
            f"{owner} has a column {taken[0]!r} of its own, and a layout needs that name. Rename or drop it."
        )
    if layout and any(
        part.source_id == have["cell"] and str(part.transform) == "identity" for part in metadata.spec().fields
    ):
        return columns, []
    return columns, [layout.names["cell"] if layout else PREFIX + "cell"]


def adopt(
    owner: str, transaction: Transaction, version: int, geometry_ids: Sequence[int], vertex_counts: bool
) -> Layout:
    """Stage whatever the table needs to be written under this version."""
    before = Layout.of(transaction.table_metadata)
    columns, fields = additions(owner, transaction.table_metadata, vertex_counts)
    if columns:
        with transaction.update_schema() as schema:
            for name in columns:
                schema.add_column(name, _TYPES[name.removeprefix(PREFIX)], doc="Kept by airflow-spatial-skew.")
    for name in fields:
        with transaction.update_spec() as spec:
            spec.add_identity(name)
    metadata = transaction.table_metadata
    ids = dict(before.ids if before else {})
    ids |= {name.removeprefix(PREFIX): metadata.schema().find_field(name).field_id for name in columns}
    record = {"format": FORMAT, "version": version, "geometry": list(geometry_ids), "columns": ids}
    wanted = {METRICS + metadata.schema().find_field(field_id).name: "full" for field_id in ids.values()}
    wanted[PROPERTY] = json.dumps(record, sort_keys=True)
    if not wanted.items() <= metadata.properties.items():
        transaction.set_properties(wanted)
    return Layout(transaction.table_metadata, version, tuple(geometry_ids), ids)
