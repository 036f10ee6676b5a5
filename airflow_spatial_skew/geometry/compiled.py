"""Loops that Numba compiles on first use, and keeps on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def compiled_in_place(function: F) -> F:
    """For a loop that allocates nothing."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function))


def inner(function: F) -> F:
    """For a helper that allocates nothing. Counting references to its arrays would cost more than its work."""
    return cast(F, numba.njit(error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True)(function))


def frozen(values: Any, dtype: Any) -> NDArray[Any]:
    """Numba compiles again for each mix of read-only and writable arguments, and Arrow's are read-only."""
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view
