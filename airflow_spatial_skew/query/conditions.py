"""Finding the spatial test and the keys in a join's condition."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_spatial_skew.geometry.sphere import EARTH_RADIUS_METERS
from airflow_spatial_skew.join.request import MAX_NEIGHBOURS
from airflow_spatial_skew.join.spec import LEFT, RIGHT, Comparison
from airflow_spatial_skew.spark.catalyst import Plan, Value
from airflow_spatial_skew.spark.simple_sql import INTEGERS, unwrapped

_PREDICATES = {
    "ST_Intersects": "intersects",
    "ST_Contains": "contains",
    "ST_Within": "within",
    "ST_Covers": "covers",
    "ST_CoveredBy": "covered_by",
    "ST_Touches": "touches",
    "ST_Crosses": "crosses",
    "ST_Overlaps": "overlaps",
    "ST_Equals": "equals",
    "ST_DWithin": "dwithin",
}
_CONVERSE = {"contains": "within", "within": "contains", "covers": "covered_by", "covered_by": "covers"}
_AT_MOST: dict[str, tuple[int, Comparison]] = {  # which operand is the smaller
    "LessThan": (0, "<"),
    "LessThanOrEqual": (0, "<="),
    "GreaterThan": (1, "<"),
    "GreaterThanOrEqual": (1, "<="),
}
_KEY_TYPES = (*INTEGERS, "float", "double", "string", "binary", "boolean", "date", "timestamp", "timestamp_ntz")
_FLATTENING = 1.01
"""No distance on the spheroid is this many times shorter than on the sphere."""


class Declined(Exception):
    """Its message says why a join is left to Spark and Sedona."""


class SpatialTest(NamedTuple):
    term: Value
    function: str
    predicate: str
    shapes: Sequence[Value]
    """The left side's, and then the right's."""
    distance: Value | None = None
    comparison: Comparison | None = None
    stretch: float | None = None
    """Set for Sedona's meters between centroids. We find the pairs within this many times the distance, and Sedona's
    own test decides."""
    k: int | None = None
    is_swapped: bool = False
    """Whether the shapes are the right side's and then the left's, as when ST_KNN searches for each right row."""


class Condition:
    def __init__(self, join: Plan) -> None:
        self._ids = [frozenset(each.id for each in side.output) for side in join.children]
        self._is_inner = join.join_type in ("Inner", "Cross")
        self.terms = join.values[0].terms if join.values else []

    def side_of(self, value: Value) -> int | None:
        """None if it reads both. A constant counts as the right side's."""
        return next((side for side in (RIGHT, LEFT) if value.references <= self._ids[side]), None)

    @property
    def spatial_function(self) -> str | None:
        """The first function that takes shapes of both sides, if this is a spatial join."""
        for part in (part for term in self.terms for part in term.walk() if part.kind.startswith("ST_")):
            if {LEFT, RIGHT} <= {self.side_of(each) for each in part.children if each.references}:
                return part.kind
        return None

    def spatial_test(self) -> SpatialTest:
        """An exact test is better than one that Sedona must finish."""
        found, reasons = [], []
        for term in self.terms:
            try:
                found += [self._in_order(test)] if (test := _test(term)) and self._is_between_sides(test) else []
            except Declined as reason:
                reasons.append(reason)
        if not found or (reasons and any(term.kind == "ST_KNN" for term in self.terms)):
            raise next(iter(reasons), Declined("no spatial test of ours is joined to the rest of its condition by AND"))
        return min(found, key=lambda test: (not test.k, test.stretch is not None))

    def _is_between_sides(self, test: SpatialTest) -> bool:
        """An outer join's condition can also test one side against a constant."""
        return all(any(shape.references & ids for shape in test.shapes) for ids in self._ids)

    def _in_order(self, test: SpatialTest) -> SpatialTest:
        if any(shape.type != "geometry" for shape in test.shapes):
            raise Declined(f"its {test.function} compares geography")
        sides = [self.side_of(shape) for shape in test.shapes]
        if set(sides) != {LEFT, RIGHT}:
            raise Declined(f"a shape of its {test.function} depends on both sides")
        if test.distance and self.side_of(test.distance) is None:
            raise Declined("its distance depends on both sides")
        if sides[0] == LEFT or test.k:
            return test._replace(is_swapped=sides[0] == RIGHT)
        return test._replace(predicate=_CONVERSE.get(test.predicate, test.predicate), shapes=test.shapes[::-1])

    def is_own_distance(self, value: Value) -> bool:
        """Whether it is the very distance by which this join finds its pairs."""
        try:
            test = self.spatial_test()
        except Declined:
            return False
        # An expression can give a shape even for the missing side of an outer join's row.
        is_null_unmatched = self._is_inner or all(shape.is_column for shape in test.shapes)
        is_measured = test.predicate in ("nearest", "dwithin") and not test.stretch and is_null_unmatched
        orders = (test.shapes, test.shapes[::-1]) if is_measured and value.kind == "ST_Distance" else ()
        return any(all(map(Value.means, value.children, order)) for order in orders)

    def key(self, term: Value) -> Sequence[Value] | None:
        """The left and the right operand, if the term is an equality that our keys can test."""
        if term.kind != "EqualTo":
            return None
        operands = {self.side_of(each): each for each in term.children if each.references}
        kind = term.children[0].type
        if operands.keys() != {LEFT, RIGHT} or not (kind in _KEY_TYPES or kind.startswith("decimal")):
            return None
        bare = (unwrapped(operands[side]) for side in (LEFT, RIGHT))
        return [each.children[0] if each.kind == "NormalizeNaNAndZero" else each for each in bare]


def _test(term: Value) -> SpatialTest | None:
    if term.kind == "ST_KNN":
        k, on_sphere, *_ = [*(each.literal if each.kind == "Literal" else None for each in term.children[2:]), False]
        if on_sphere is None or not (k and 1 <= k <= MAX_NEIGHBOURS):
            raise Declined(f"its ST_KNN has no constant k from 1 to {MAX_NEIGHBOURS:,}, or no constant unit")
        return SpatialTest(term, term.kind, "nearest", term.children[:2], stretch=1 if on_sphere else None, k=k)
    if term.kind in _PREDICATES:
        shapes, (distance, on_spheroid, *_) = term.children[:2], [*term.children[2:], None, None]
        if on_spheroid and (on_spheroid.kind != "Literal" or on_spheroid.literal is None):
            raise Declined("its unit of distance is not a constant")
        stretch = _FLATTENING if on_spheroid and on_spheroid.literal else None
        return SpatialTest(term, term.kind, _PREDICATES[term.kind], shapes, distance, None, stretch)
    if term.kind not in _AT_MOST:
        return None
    smaller, comparison = _AT_MOST[term.kind]
    measure, limit = term.children[smaller], term.children[1 - smaller]
    stretches = {"ST_Distance": None, "ST_DistanceSphere": _FLATTENING, "ST_DistanceSpheroid": _FLATTENING}
    if measure.kind not in stretches:
        return None
    for radius in measure.children[2:]:
        if radius.kind != "Literal" or not radius.literal or not radius.literal > 0:
            raise Declined("its sphere's radius is not a constant")
        stretches[measure.kind] = _FLATTENING * EARTH_RADIUS_METERS / radius.literal
    shapes = measure.children[:2]
    return SpatialTest(term, measure.kind, "dwithin", shapes, limit, comparison, stretches[measure.kind])
