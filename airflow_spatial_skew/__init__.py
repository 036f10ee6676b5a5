"""Balanced, exact spatial joins on Spark and Iceberg, for Airflow."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_spatial_skew.jobs.function import spatial_join as spatial_join

__version__ = "0.1.0"

LOADED_AT = time.monotonic()
"""A Spark worker's first task starts about here, and spends a while on imports."""

# Airflow imports this package while it discovers providers, so nothing heavy may load here.
_LAZY = {"spatial_join": "jobs.function"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
