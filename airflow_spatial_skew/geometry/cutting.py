"""Cutting a shape into pieces with few vertices."""

from typing import Any

import numpy as np
import shapely

MAX_DEPTH = 64


def cut(shape: Any, max_vertices: int, depth: int = 0) -> list[Any]:
    """Pieces whose union is the valid `shape`. A cut adds vertices, rounded to the nearest double."""
    if shapely.get_num_coordinates(shape) <= max_vertices or depth > MAX_DEPTH:
        return [shape]
    if len(parts := shapely.get_parts(shape)) > 1 or shape.geom_type.startswith(("Multi", "Geometry")):
        return [piece for part in parts if not part.is_empty for piece in cut(part, max_vertices, depth)]
    if shape.geom_type == "LineString":  # Cut at its own vertices, a line does not move at all.
        points = shapely.get_coordinates(shape, include_z=shape.has_z)
        runs = (points[start : start + max_vertices] for start in range(0, len(points) - 1, max_vertices - 1))
        return [shapely.LineString(run) for run in runs]
    west, south, east, north = shape.bounds
    x, y = (west + east) / 2, (south + north) / 2
    is_wide = east - west > north - south
    halves = (
        [(west, south, x, north), (x, south, east, north)]
        if is_wide
        else [(west, south, east, y), (west, y, east, north)]
    )
    pieces = shapely.get_parts(shapely.intersection(shape, shapely.box(*np.transpose(halves))))
    return [piece for part in pieces if part.area > 0 for piece in cut(part, max_vertices, depth + 1)]
