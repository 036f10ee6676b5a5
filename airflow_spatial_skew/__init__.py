"""Balanced, exact spatial joins on Spark and Iceberg, for Airflow."""

import time
from typing import TYPE_CHECKING

from airflow_spatial_skew.lazy import lazy_exports

if TYPE_CHECKING:
    from airflow_spatial_skew.jobs.function import spatial_join as spatial_join

__version__ = "0.1.0"

LOADED_AT = time.monotonic()
"""A Spark worker's first task starts about here, and spends a while on imports."""

# Airflow imports this package while it discovers providers, so nothing heavy may load here.
__getattr__ = lazy_exports(
    __name__,
    {
        "spatial_join": "jobs.function",
        "recorded_spatial_join": "jobs.function",
        "read_window": "jobs.layout_functions",
        "append_with_mapping": "jobs.layout_functions",
    },
)
