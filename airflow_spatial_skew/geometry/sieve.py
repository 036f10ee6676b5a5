"""Settles the pairs whose answer floating point cannot get wrong. GEOS gets the rest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_spatial_skew.geometry.compiled import Floats, Ints, compiled, compiled_in_place, frozen, inner
from airflow_spatial_skew.geometry.shapes import AREA, MIXED, POINT, Shapes

APART, MEET, UNSURE = 0, 1, 2
"""A point MEETs an area only if it is strictly inside."""
GRAZING, CLEAR, INSIDE, CROSSING = range(4)
"""Shapes are GRAZING if a vertex of one may lie within rounding error of the other's outline, and else CLEAR. A clear
one that lies wholly in an area's interior may be found to be INSIDE, and clear ones whose edges cross are CROSSING."""

_NOT_AN_AREA = 3

BANDED_VERTICES = 48
_GRIDDED_VERTICES = 128
_ROUNDING = 1e-14
"""Thirty times the relative error that the orientation determinant can have."""
_DISTANCE_ROUNDING = 1e-9
_COORDINATE_ROUNDING = 1e-12
"""Thousands of times the relative error with which GEOS places a crossing."""
_EXTREME = 1e80
"""To place a crossing GEOS multiplies three coordinates, which can overflow or vanish beyond this scale."""


class Edges(NamedTuple):
    """Shapes. The larger ones have their edges listed by horizontal band, and a square grid over their box."""

    kinds: NDArray[np.int8]
    boxes: Floats
    starts: Ints
    steps: NDArray[np.uint8]
    xy: Floats
    first_band: Ints
    band_starts: Ints
    band_edges: Ints
    grid_sides: Ints
    grid_starts: Ints
    squares: NDArray[np.int8]
    """UNSURE where an edge may pass, and elsewhere how every point in the square fares."""

    @classmethod
    def of(cls, shapes: Shapes) -> "Edges":
        arrays = shapes.kinds, shapes.boxes, shapes.starts, shapes.steps, shapes.xy
        return cls(*arrays, *_band_edges(*arrays), *_mark_squares(*arrays))


@inner
def _band(y: float, south: float, north: float, bands: int) -> int:
    return int(min(max((y - south) / (north - south), 0.0) * bands, bands - 1.0))


@compiled
def _band_edges(
    kinds: NDArray[np.int8], boxes: Floats, starts: Ints, steps: NDArray[np.uint8], xy: Floats
) -> tuple[Ints, Ints, Ints]:
    first_band = np.zeros(len(kinds) + 1, np.int32)
    for shape in range(len(kinds)):
        count, height, bands = starts[shape + 1] - starts[shape], boxes[shape, 3] - boxes[shape, 1], 0
        if count >= BANDED_VERTICES and kinds[shape] != MIXED and 0 < height < np.inf:
            climb = 1.0
            for edge in range(starts[shape], starts[shape + 1]):
                climb += abs(xy[edge + steps[edge], 1] - xy[edge, 1]) / height
            bands = int(count / climb) + 1  # So that an edge lies in two bands on average, however it zigzags.
        first_band[shape + 1] = first_band[shape] + bands
    band_starts, band_edges = np.zeros(first_band[-1] + 2, np.int64), np.empty(0, np.int32)
    for filling in range(2):
        for shape in range(len(kinds)):
            bands, south, north = first_band[shape + 1] - first_band[shape], boxes[shape, 1], boxes[shape, 3]
            for edge in range(starts[shape], starts[shape + 1] if bands else 0):
                one, other = (
                    _band(xy[edge, 1], south, north, bands),
                    _band(xy[edge + steps[edge], 1], south, north, bands),
                )
                for band in range(first_band[shape] + min(one, other), first_band[shape] + max(one, other) + 1):
                    if filling:
                        band_edges[band_starts[band + 1]] = edge
                    band_starts[band + 2 - filling] += 1
        if not filling:
            for band in range(1, len(band_starts)):
                band_starts[band] += band_starts[band - 1]
            band_edges = np.empty(band_starts[-1], np.int32)
    return first_band, band_starts, band_edges


@compiled
def _mark_squares(
    kinds: NDArray[np.int8], boxes: Floats, starts: Ints, steps: NDArray[np.uint8], xy: Floats
) -> tuple[Ints, Ints, NDArray[np.int8]]:
    sides, firsts = np.zeros(len(kinds), np.int32), np.zeros(len(kinds) + 1, np.int64)
    for shape in range(len(kinds)):
        count, width, height = (
            starts[shape + 1] - starts[shape],
            boxes[shape, 2] - boxes[shape, 0],
            boxes[shape, 3] - boxes[shape, 1],
        )
        if count >= _GRIDDED_VERTICES and kinds[shape] == AREA and 0 < width * height < np.inf:
            length, area = 1.0, 1.0
            for edge in range(starts[shape], starts[shape + 1]):
                across = abs(xy[edge + steps[edge], 0] - xy[edge, 0]) / width
                up = abs(xy[edge + steps[edge], 1] - xy[edge, 1]) / height
                length, area = length + across + up, area + across * up
            sides[shape] = 2 * min(count / length, np.sqrt(count / area))  # So that an edge marks only a few squares.
        firsts[shape + 1] = firsts[shape] + sides[shape] * sides[shape]
    squares = np.zeros(firsts[-1], np.int8)
    for shape in range(len(kinds)):
        side, west, south, east, north = (
            sides[shape],
            boxes[shape, 0],
            boxes[shape, 1],
            boxes[shape, 2],
            boxes[shape, 3],
        )
        column, row = 0, 0
        for vertex in range(starts[shape], starts[shape + 1] if side else 0):
            x, y = _band(xy[vertex, 0], west, east, side), _band(xy[vertex, 1], south, north, side)
            if vertex > starts[shape] and steps[vertex - 1]:
                for line in range(min(row, y), max(row, y) + 1):
                    for square in range(min(column, x), max(column, x) + 1):
                        squares[firsts[shape] + line * side + square] |= UNSURE
                    # The lowest bit counts the edges that cross the top of the line, each in one of its own squares.
                    squares[firsts[shape] + line * side + x] ^= line < max(row, y)
            column, row = x, y
    inside = 0  # Rings are closed, so this is 0 again at the end of every line.
    for square in range(len(squares)):
        inside ^= squares[square] & 1
        squares[square] = UNSURE if squares[square] & UNSURE else inside
    return sides, firsts, squares


@inner
def edges_between(of: Edges, shape: int, south: float, north: float) -> tuple[np.uintp, np.uintp, bool]:
    """A range that holds every edge at these heights: of `band_edges` if the flag is set, else of the vertices."""
    first, bands = of.first_band[shape], of.first_band[shape + 1] - of.first_band[shape]
    if not bands:
        return np.uintp(of.starts[shape]), np.uintp(of.starts[shape + 1]), False
    low = _band(south, of.boxes[shape, 1], of.boxes[shape, 3], bands)
    high = _band(north, of.boxes[shape, 1], of.boxes[shape, 3], bands)
    return np.uintp(of.band_starts[first + low]), np.uintp(of.band_starts[first + high + 1]), True


@inner
def _side(x0: float, y0: float, x1: float, y1: float, x: float, y: float) -> int:
    """1 if the point is left of the line, -1 if right, and 0 if it is too close to tell."""
    one, other = (x1 - x0) * (y - y0), (y1 - y0) * (x - x0)
    margin = _ROUNDING * (abs(one) + abs(other)) + 1e-290
    return int(one - other > margin) - int(other - one > margin)


@inner
def locate(x: float, y: float, of: Edges, shape: int) -> int:
    """The point must lie in the area's box."""
    side = of.grid_sides[shape]
    if side:
        row = _band(y, of.boxes[shape, 1], of.boxes[shape, 3], side)
        square = of.grid_starts[shape] + row * side + _band(x, of.boxes[shape, 0], of.boxes[shape, 2], side)
        if of.squares[square] != UNSURE:
            return int(of.squares[square])
    return _cast_ray(x, y, of, shape)


@inner
def _cast_ray(x: float, y: float, of: Edges, shape: int) -> int:
    """Count the edges that a ray to the east crosses, as GEOS does for a prepared polygon."""
    start, stop, banded = edges_between(of, shape, y, y)
    inside = 0
    for position in range(start, stop):
        edge = np.uintp(of.band_edges[position]) if banded else position
        y0, y1 = of.xy[edge, 1], of.xy[edge + np.uintp(of.steps[edge]), 1]
        if (y0 - y) * (y1 - y) > 0:
            continue
        x0, x1 = of.xy[edge, 0], of.xy[edge + np.uintp(of.steps[edge]), 0]
        side, straddles = _side(x0, y0, x1, y1, x, y), (y0 > y) != (y1 > y)
        if side == 0 and (straddles or min(x0, x1) <= x <= max(x0, x1)):
            return UNSURE
        inside ^= straddles & ((side > 0) == (y1 > y0))
    return inside


@inner
def _holds_a_path(area: Edges, outer: int, of: Edges, shape: int) -> int:
    """Whether the area holds the last vertex of any ring, line or point of the shape."""
    west, south, east, north = area.boxes[outer, 0], area.boxes[outer, 1], area.boxes[outer, 2], area.boxes[outer, 3]
    start, stop, banded = edges_between(of, shape, south, north)
    verdict = APART
    for position in range(start, stop):
        vertex = np.uintp(of.band_edges[position]) if banded else position
        x, y = of.xy[vertex, 0], of.xy[vertex, 1]
        if of.steps[vertex] == 0 and (west <= x) & (x <= east) & (south <= y) & (y <= north):
            found = locate(x, y, area, outer)
            if found == MEET:
                return MEET
            verdict = max(verdict, found)
    return verdict


@inner
def _distance(x0: float, y0: float, x1: float, y1: float, x: float, y: float) -> float:
    dx, dy, x, y = x1 - x0, y1 - y0, x - x0, y - y0
    length = dx * dx + dy * dy
    along = min(max((x * dx + y * dy) / length, 0.0), 1.0) if length else 0.0
    return float(np.sqrt((x - along * dx) ** 2 + (y - along * dy) ** 2))


@inner
def _start_together(x0: float, y0: float, x1: float, y1: float, u0: float, v0: float, u1: float, v1: float) -> bool:
    """Neighbouring blocks share vertices, which needs no arithmetic. An edge of no length is left to GEOS."""
    return (x0 == u0) & (y0 == v0) & ((x0 != x1) | (y0 != y1)) & ((u0 != u1) | (v0 != v1))


@inner
def _outlines_meet(a: Edges, one: int, b: Edges, other: int, reach: float) -> int:
    """Whether an edge of one shape crosses an edge of the other, or comes within `reach` of it."""
    verdict, wide = APART, reach * (1 + _DISTANCE_ROUNDING)
    for edge in range(np.uintp(a.starts[one]), np.uintp(a.starts[one + 1])):
        end = edge + np.uintp(a.steps[edge])
        x0, y0, x1, y1 = a.xy[edge, 0], a.xy[edge, 1], a.xy[end, 0], a.xy[end, 1]
        west, south, east, north = min(x0, x1) - wide, min(y0, y1) - wide, max(x0, x1) + wide, max(y0, y1) + wide
        if (west > b.boxes[other, 2]) | (east < b.boxes[other, 0]):
            continue
        if (south > b.boxes[other, 3]) | (north < b.boxes[other, 1]):
            continue
        start, stop, banded = edges_between(b, other, south, north)
        for position in range(start, stop):
            near = np.uintp(b.band_edges[position]) if banded else position
            far = near + np.uintp(b.steps[near])
            u0, v0, u1, v1 = b.xy[near, 0], b.xy[near, 1], b.xy[far, 0], b.xy[far, 1]
            if (min(u0, u1) > east) | (max(u0, u1) < west) | (min(v0, v1) > north) | (max(v0, v1) < south):
                continue
            theirs = _side(x0, y0, x1, y1, u0, v0) * _side(x0, y0, x1, y1, u1, v1)
            mine = _side(u0, v0, u1, v1, x0, y0) * _side(u0, v0, u1, v1, x1, y1)
            if theirs < 0 and mine < 0:
                return MEET
            if _start_together(x0, y0, x1, y1, u0, v0, u1, v1):
                return MEET
            if theirs <= 0 and mine <= 0 and not reach:
                verdict = UNSURE
            if reach:
                gap = min(
                    min(_distance(x0, y0, x1, y1, u0, v0), _distance(x0, y0, x1, y1, u1, v1)),
                    min(_distance(u0, v0, u1, v1, x0, y0), _distance(u0, v0, u1, v1, x1, y1)),
                )
                margin = _DISTANCE_ROUNDING * (reach + east - west + north - south + abs(u1 - u0) + abs(v1 - v0))
                if gap < reach - margin:
                    return MEET
                if not gap > reach + margin:
                    verdict = UNSURE
    return verdict


@inner
def _contact(a: Edges, one: int, b: Edges, other: int) -> int:
    margin, crosses = 1 / _EXTREME, False
    for side in range(4):
        margin = max(margin, _COORDINATE_ROUNDING * max(abs(a.boxes[one, side]), abs(b.boxes[other, side])))
    if margin > _EXTREME:
        return GRAZING
    paths = 0
    for edge in range(np.uintp(a.starts[one]), np.uintp(a.starts[one + 1])):
        end = edge + np.uintp(a.steps[edge])
        paths += end == edge
        x0, y0, x1, y1 = a.xy[edge, 0], a.xy[edge, 1], a.xy[end, 0], a.xy[end, 1]
        west, south = min(x0, x1) - margin, min(y0, y1) - margin
        east, north = max(x0, x1) + margin, max(y0, y1) + margin
        if (south > b.boxes[other, 3]) | (north < b.boxes[other, 1]):
            continue
        start, stop, banded = edges_between(b, other, south, north)
        for position in range(start, stop):
            near = np.uintp(b.band_edges[position]) if banded else position
            far = near + np.uintp(b.steps[near])
            u0, v0, u1, v1 = b.xy[near, 0], b.xy[near, 1], b.xy[far, 0], b.xy[far, 1]
            if (min(u0, u1) > east) | (max(u0, u1) < west) | (min(v0, v1) > north) | (max(v0, v1) < south):
                continue
            # Every vertex starts an edge, if only one of no length.
            if not (_distance(x0, y0, x1, y1, u0, v0) > margin and _distance(u0, v0, u1, v1, x0, y0) > margin):
                return GRAZING
            theirs = _side(x0, y0, x1, y1, u0, v0) * _side(x0, y0, x1, y1, u1, v1)
            crosses |= theirs <= 0 and _side(u0, v0, u1, v1, x0, y0) * _side(u0, v0, u1, v1, x1, y1) <= 0
    if crosses:
        return CROSSING
    if paths > 1 or b.kinds[other] != AREA or _holds_a_path(b, other, a, one) != MEET:
        return CLEAR
    return CLEAR if a.kinds[one] == AREA and _holds_a_path(a, one, b, other) != APART else INSIDE


@inner
def _barely_reach(a: Edges, one: int, b: Edges, other: int, reach: float) -> bool:
    """GEOS's distances, of the boxes and of edges that only just cross, have errors that grow with the shapes."""
    squared, sizes = 0.0, 0.0
    for axis in range(2):
        low, high = max(a.boxes[one, axis], b.boxes[other, axis]), min(a.boxes[one, axis + 2], b.boxes[other, axis + 2])
        size = a.boxes[one, axis + 2] - a.boxes[one, axis] + b.boxes[other, axis + 2] - b.boxes[other, axis]
        squared, sizes = squared + max(low - high + _ROUNDING * size, 0.0) ** 2, sizes + size
    if not np.sqrt(squared) < reach:
        return True
    return a.kinds[one] != POINT and reach < _DISTANCE_ROUNDING * sizes and _contact(a, one, b, other) == GRAZING


@inner
def relate(a: Edges, one: int, b: Edges, other: int, reach: float) -> int:
    """The first shape has no more vertices than the second."""
    if a.kinds[one] == MIXED or b.kinds[other] == MIXED:
        return UNSURE
    if a.kinds[one] == POINT and not reach:
        if b.kinds[other] == AREA:
            return locate(a.xy[a.starts[one], 0], a.xy[a.starts[one], 1], b, other)
        if b.kinds[other] == POINT:
            return MEET  # Their boxes overlap.
    inside = _holds_a_path(b, other, a, one) if b.kinds[other] == AREA else APART
    if inside == MEET:
        return MEET
    crossing = _outlines_meet(a, one, b, other, reach)
    if crossing == MEET:
        return MEET
    around = _holds_a_path(a, one, b, other) if a.kinds[one] == AREA else APART
    return MEET if around == MEET else max(inside, crossing, around)


@compiled_in_place
def _sift(
    a: Edges, ones: Ints, b: Edges, others: Ints, reaches: Floats, ties: bool, verdicts: NDArray[np.int8]
) -> None:
    """Settle the pairs whose first shape is the smaller, and if `ties` those of equal size."""
    x, y, last, verdict, varies = np.nan, np.nan, -1, APART, len(reaches) > 1
    for pair in range(len(ones)):
        one, other, reach = ones[pair], others[pair], reaches[pair * varies]
        if a.starts[one + 1] - a.starts[one] < b.starts[other + 1] - b.starts[other] + ties:
            # The points of a pile come one after another, and are tested once.
            if a.kinds[one] != POINT or other != last or a.boxes[one, 0] != x or a.boxes[one, 1] != y or varies:
                verdict = relate(a, one, b, other, reach)
                if reach and verdict == MEET and _barely_reach(a, one, b, other, reach):
                    verdict = UNSURE
                x, y, last = a.boxes[one, 0], a.boxes[one, 1], other if a.kinds[one] == POINT else -1
            verdicts[pair] = verdict


@compiled_in_place
def _locate_all(xy: Floats, points: Ints, areas: Edges, others: Ints, verdicts: NDArray[np.int8]) -> None:
    """The commonest join. It fetches only a point's coordinates, since waiting for memory takes half of `_sift`."""
    x, y, last, verdict = np.nan, np.nan, -1, APART
    for pair in range(len(points)):
        if others[pair] != last or xy[points[pair], 0] != x or xy[points[pair], 1] != y:
            x, y, last = xy[points[pair], 0], xy[points[pair], 1], int(others[pair])
            verdict = locate(x, y, areas, last) if areas.kinds[last] == AREA else _NOT_AN_AREA
        verdicts[pair] = verdict


def sift(left: Edges, lefts: Ints, right: Edges, rights: Ints, reach: float | Floats) -> NDArray[np.int8]:
    """For each pair with overlapping boxes, whether the shapes come within `reach` of each other."""
    verdicts, reaches = np.empty(len(lefts), np.int8), frozen(reach, np.float64)
    for one, ones, other, others in ((left, lefts, right, rights), (right, rights, left, lefts)):
        if len(one.xy) == len(one.kinds) and not reaches.any() and one.kinds.max(initial=0) <= POINT:
            _locate_all(one.xy, ones, other, others, verdicts)
            if verdicts.max(initial=0) < _NOT_AN_AREA:
                return verdicts
    _sift(left, lefts, right, rights, reaches, True, verdicts)
    _sift(right, rights, left, lefts, reaches, False, verdicts)
    return verdicts


@compiled_in_place
def _contacts(a: Edges, ones: Ints, b: Edges, others: Ints, found: NDArray[np.int8]) -> None:
    for pair in range(len(ones)):
        is_mixed = a.kinds[ones[pair]] == MIXED or b.kinds[others[pair]] == MIXED
        found[pair] = GRAZING if is_mixed else _contact(a, ones[pair], b, others[pair])


def contacts(small: Edges, smalls: Ints, large: Edges, larges: Ints) -> NDArray[np.int8]:
    """For each pair, how the outlines lie to each other."""
    found = np.empty(len(smalls), np.int8)
    _contacts(small, frozen(smalls, np.int32), large, frozen(larges, np.int32), found)
    return found
