"""The exact test of a window, and the filter by which Spark's own reader skips the rest of a table."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import or_

import numpy as np
import pyarrow as pa
import shapely
from pyspark.sql import Column
from pyspark.sql import functions as F

from airflow_spatial_skew.cluster.frames import column
from airflow_spatial_skew.geometry.column import GeometryColumn
from airflow_spatial_skew.geometry.encoding import naming_rows, to_wkb
from airflow_spatial_skew.geometry.predicates import Relation, Testable
from airflow_spatial_skew.layout.columns import BOX, METRICS, Layout
from airflow_spatial_skew.layout.files import LiveFile, bound
from airflow_spatial_skew.layout.grids import outward
from airflow_spatial_skew.layout.window import Window

_INTERSECTS = Relation("intersects")


class Sieve:
    """Keeps the rows that a join with the window would keep."""

    def __init__(self, window: Window, geometry: GeometryColumn) -> None:
        self.wkb, self.geometry = [shapely.to_wkb(part) for part in window.parts], geometry

    @cached_property
    def _parts(self) -> Testable:
        return _INTERSECTS.read(pa.array(self.wkb, pa.binary()))

    def keep(self, table: pa.Table, describe: Callable[[int], str]) -> pa.Table:
        kept = np.zeros(table.num_rows, bool)
        with naming_rows(self.geometry, describe):
            shapes = _INTERSECTS.read(to_wkb(table, self.geometry))
            for part, box in enumerate(self._parts.boxes):
                near = (shapes.boxes[:, :2] <= box[2:]).all(axis=1) & (shapes.boxes[:, 2:] >= box[:2]).all(axis=1)
                rows = np.flatnonzero(near).astype(np.int32)
                if rows.size:
                    kept[rows] |= _INTERSECTS.holds(shapes, rows, self._parts, np.full_like(rows, part))
        return table.filter(kept)


def near_window(layout: Layout, window: Window, foreign: Sequence[LiveFile]) -> Column:
    """True for each row that may meet the window. In a foreign file that is every row, whatever its box says."""
    # Iceberg's statistics put -0.0 below 0.0, so the sides are moved off both.
    boxes = outward(window.boxes + np.array([-1, -1, 1, 1]) * 1e-30).tolist()
    xmin, ymin, xmax, ymax = (column(layout.names[side]) for side in BOX)
    tests = [covering(layout, foreign)]
    for box in boxes:
        west, south, east, north = (F.lit(side).cast("float") for side in box)
        tests.append((xmin <= east) & (ymin <= north) & (xmax >= west) & (ymax >= south))
    return reduce(or_, tests)


def covering(layout: Layout, files: Sequence[LiveFile]) -> Column:
    """True for every row of these files. Spark cannot be told which files to open, but it skips other cells."""
    name, cell_id = layout.names["cell"], layout.ids["cell"]
    is_measured = layout.metadata.properties.get(METRICS + name) == "full"
    cell, specs, spans, nulls = column(name), layout.metadata.specs(), set(), False
    for file in (live.file for live in files):
        counts, low, high = (
            file.value_counts or {},
            bound(file.lower_bounds, cell_id),
            bound(file.upper_bounds, cell_id),
        )
        empty = (file.null_value_counts or {}).get(cell_id)
        for at, part in enumerate(specs[file.spec_id].fields):
            if part.source_id == cell_id and str(part.transform) == "identity":
                low = high = file.partition[at]
                empty = file.record_count if low is None else 0
        nulls |= empty != 0
        predates_column = is_measured and bool(counts) and cell_id not in counts
        if low is not None and high is not None:
            spans.add((low, high))
        elif empty != file.record_count and not predates_column:
            return F.lit(True)
    tests = [cell.isNull()] if nulls else []
    if single := sorted(low for low, high in spans if low == high):
        # Iceberg stops pruning by statistics for a long list, but still prunes partitions.
        tests.append(cell.isin(single))
    if wide := [span for span in spans if span[0] != span[1]]:
        tests.append(cell.between(min(low for low, _ in wide), max(high for _, high in wide)))
    return reduce(or_, tests) if tests else F.lit(False)
