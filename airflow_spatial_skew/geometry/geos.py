"""Plain GEOS's `predicate(left, right)`, without reading a large shape whole for each pair.

Where outlines touch or nearly do, GEOS's answer can depend on the order of its arguments and on whether the first is
prepared. So the larger shape is prepared only where that cannot matter. Elsewhere it is thinned.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from shapely.errors import GEOSException

from airflow_spatial_skew.geometry.column import Unreadable
from airflow_spatial_skew.geometry.compiled import Flags, Floats, Ints
from airflow_spatial_skew.geometry.distance import Outlines
from airflow_spatial_skew.geometry.shapes import AREA, LINEAR, MIXED, Shapes
from airflow_spatial_skew.geometry.sieve import CLEAR, CROSSING, GRAZING, INSIDE, Edges, contacts
from airflow_spatial_skew.geometry.thinning import THINNED_VERTICES, Thinner

Objects = NDArray[np.object_]

CONVERSE = {"contains": "within", "within": "contains", "covers": "covered_by", "covered_by": "covers"}
_PATTERNS = {"contains": "T*****FF*", "covers": "******FF*"}
_DISJOINT = "FF*FF****"
_COLLECTION = shapely.GeometryType.GEOMETRYCOLLECTION


class Undecided(Unreadable):
    """GEOS throws on this pair of rows. To a caller that can name only the left row, that one is unreadable."""

    def __init__(self, left: int, right: int, reason: str) -> None:
        super().__init__(left, f"has a shape that GEOS cannot test ({reason})")
        self.right, self.reason = right, reason


class Testable(Shapes):
    """Shapes with what testing them needs. Each form of a shape is built once."""

    def __init__(self, wkb: pa.Array | pa.ChunkedArray) -> None:
        super().__init__(wkb)
        self._forms: dict[str, Objects] = {}

    @cached_property
    def edges(self) -> Edges:
        return Edges.of(self)

    @cached_property
    def outlines(self) -> Outlines:
        return Outlines.of(self.edges)

    @cached_property
    def thinner(self) -> Thinner:
        return Thinner(self, self.edges)

    def sizes(self, rows: Ints) -> Ints:
        """In vertices, which unlike bytes do not depend on the encoding."""
        sizes = self.starts[rows + 1] - self.starts[rows]
        mixed = self.kinds[rows] == MIXED
        sizes[mixed] = shapely.get_num_coordinates(self.either(rows[mixed]))
        return sizes

    def are_points(self, rows: Ints) -> Flags:
        """Points and multipoints."""
        mixed, points = self.kinds[rows] == MIXED, np.zeros(len(rows), bool)
        points[mixed] = shapely.get_dimensions(self.either(rows[mixed])) == 0
        points[~mixed] = self.steps[self.starts[rows[~mixed]]] == 0
        return points

    def either(self, rows: Ints) -> Objects:
        """Prepared or not, which matters only in a predicate's first argument."""
        return self._form("either", rows, self._parse)

    def plain(self, rows: Ints) -> Objects:
        objects = self.either(rows)
        taken = shapely.is_prepared(objects)
        objects[taken] = self._form("plain", rows[taken], self._parse)
        return objects

    def prepared(self, rows: Ints) -> Objects:
        return self._form("prepared", rows, self._prepare)

    def _form(self, name: str, rows: Ints, build: Callable[[Ints], Objects]) -> Objects:
        if name not in self._forms:
            self._forms[name] = np.empty(len(self.kinds), object)
        objects = self._forms[name]
        if (missing := np.unique(rows[shapely.is_missing(objects[rows])])).size:
            objects[missing] = build(missing)
        return objects[rows]

    def _parse(self, rows: Ints) -> Objects:
        objects = self.geos(rows)
        for at in np.flatnonzero(shapely.get_type_id(objects) == _COLLECTION):
            objects[at] = _without_empty_rings(objects[at])
        return objects

    def _prepare(self, rows: Ints) -> Objects:
        objects = self.either(rows)
        shapely.prepare(objects)
        # GEOS locates a prepared polygon's first point by another rule than the rest, which an invalid one can tell.
        areas = self.kinds[rows] == AREA
        shapely.intersects_xy(objects[areas], self.boxes[rows[areas], :2])
        return objects


def evaluate(predicate: str, distances: Floats, left: Testable, lefts: Ints, right: Testable, rights: Ints) -> Flags:
    """How a pair is tested depends on the pair alone, so no plan can change an answer. Raises Undecided."""
    try:
        with np.errstate(all="ignore"):
            if predicate in ("dwithin", "equals"):  # Equals has no prepared form, and dwithin's misses some members.
                return _plain(predicate, distances, left.plain(lefts), right.either(rights))
            return _relate(predicate, left, lefts, right, rights)
    except GEOSException:
        if len(lefts) == 1:
            return np.array([_try_again(predicate, distances[0], left, lefts, right, rights)])
    halves = np.array_split(np.arange(len(lefts)), 2)
    return np.concatenate([evaluate(predicate, distances[at], left, lefts[at], right, rights[at]) for at in halves])


def _relate(predicate: str, left: Testable, lefts: Ints, right: Testable, rights: Ints) -> Flags:
    left_is_large = left.sizes(lefts) >= right.sizes(rights)
    # Points are always located in the prepared polygon, so that an invalid one follows one rule.
    left_is_large |= (left.kinds[lefts] == AREA) & right.are_points(rights)
    left_is_large &= ~((right.kinds[rights] == AREA) & left.are_points(lefts))
    found = np.empty(len(lefts), bool)
    for chosen, large, larges, small, smalls in (
        (left_is_large, left, lefts, right, rights),
        (~left_is_large, right, rights, left, lefts),
    ):
        if chosen.any():
            found[chosen] = _relate_large(
                predicate, chosen is left_is_large, large, larges[chosen], small, smalls[chosen]
            )
    return found


def _relate_large(
    predicate: str, is_first: bool, large: Testable, larges: Ints, small: Testable, smalls: Ints
) -> Flags:
    """`is_first` says whether the large shapes are the predicate's first argument."""
    from_large = predicate if is_first else CONVERSE.get(predicate, predicate)
    has_points = small.are_points(smalls) | large.are_points(larges)
    contact = np.where(has_points, CLEAR, GRAZING)  # A point is located in the same way in either order.
    if predicate != "intersects":  # Else the sieve has settled all that are clear.
        contact[~has_points] = contacts(small.edges, smalls[~has_points], large.edges, larges[~has_points])
    found: Flags = (contact == INSIDE) & (from_large in ("contains", "covers"))

    # Areas whose edges cross share some interior, and so do more than touch.
    cannot_touch = (predicate == "touches") & (large.kinds[larges] == AREA) & (small.kinds[smalls] == AREA)
    clear = np.flatnonzero((contact == CLEAR) | ((contact == CROSSING) & ~cannot_touch))
    found[clear] = _prepared(from_large, large, larges[clear], small, smalls[clear])

    grazing = np.flatnonzero(contact == GRAZING)
    is_giant, kinds = large.sizes(larges[grazing]) >= THINNED_VERTICES, large.kinds[larges[grazing]]
    can_thin = is_giant & ((kinds == AREA) | (kinds == LINEAR))
    # Preparing a collection only adds indexes to the plain algorithm.
    can_prepare = is_giant & (kinds == MIXED) & (is_first or predicate == "intersects")
    thinned, prepared, whole = grazing[can_thin], grazing[can_prepare], grazing[~can_thin & ~can_prepare]

    def in_order(pairs: Ints, objects: Objects) -> Flags:
        if is_first:
            return _plain(predicate, 0, objects, small.either(smalls[pairs]))
        return _plain(predicate, 0, small.plain(smalls[pairs]), objects)

    found[prepared] = getattr(shapely, predicate)(large.prepared(larges[prepared]), small.either(smalls[prepared]))
    found[whole] = in_order(whole, (large.plain if is_first else large.either)(larges[whole]))
    for objects in large.thinner.around(larges[thinned], small.boxes[smalls[thinned]]) if thinned.size else ():
        batch, thinned = thinned[: len(objects)], thinned[len(objects) :]
        found[batch] = in_order(batch, objects)
    return found


def _prepared(predicate: str, large: Testable, larges: Ints, small: Testable, smalls: Ints) -> Flags:
    """Prepared contains, covers and intersects have algorithms of their own. A pattern keeps to the plain one."""
    ones, others = large.prepared(larges), small.either(smalls)
    if predicate in _PATTERNS:
        return np.asarray(shapely.relate_pattern(ones, others, _PATTERNS[predicate]))
    if predicate != "intersects":
        return np.asarray(getattr(shapely, predicate)(ones, others))
    found, mixed = np.empty(len(ones), bool), (large.kinds[larges] == MIXED) | (small.kinds[smalls] == MIXED)
    found[~mixed] = shapely.intersects(ones[~mixed], others[~mixed])
    found[mixed] = ~shapely.relate_pattern(ones[mixed], others[mixed], _DISJOINT)
    return found


def _plain(predicate: str, distance: float | Floats, ones: Any, others: Any) -> Flags:
    return np.asarray(getattr(shapely, predicate)(ones, others, *([distance] if predicate == "dwithin" else [])))


def _try_again(predicate: str, distance: float, left: Testable, lefts: Ints, right: Testable, rights: Ints) -> bool:
    """GEOS throws on a repeated vertex where a collection's polygons meet. Without it, the shapes are the same."""
    pair = np.concatenate([left.plain(lefts), right.either(rights)])
    with np.errstate(all="ignore"):
        try:
            return bool(_plain(predicate, distance, *pair))
        except GEOSException as error:
            reason = " ".join(str(error).split())
        with suppress(GEOSException):
            return bool(_plain(predicate, distance, *shapely.remove_repeated_points(pair)))
    raise Undecided(int(lefts[0]), int(rights[0]), reason)


def _without_empty_rings(shape: Any) -> Any:
    """GEOS crashes on an empty ring in a collection whose polygons meet. An empty point stands in for a member."""
    if shape.is_empty:
        return shapely.Point()
    if shape.geom_type == "GeometryCollection":
        return shapely.geometrycollections([_without_empty_rings(part) for part in shapely.get_parts(shape)])
    if shape.geom_type == "MultiPolygon":
        return shapely.multipolygons([_without_empty_rings(part) for part in shape.geoms if not part.is_empty])
    if shape.geom_type == "Polygon" and shapely.get_num_interior_rings(shape):
        return shapely.Polygon(shape.exterior, [ring for ring in shape.interiors if not ring.is_empty])
    return shape
