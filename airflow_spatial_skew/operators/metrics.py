"""Gauges, sent wherever Airflow sends its own metrics."""

import re

from airflow.sdk.observability import stats


def emit_gauge(name: str, value: float | None, *about: str) -> None:
    """Set `spatial_skew.<name>.<about...>`. What it is about goes in the name, since plain StatsD has no tags."""
    if value is not None:
        stats.gauge(".".join(["spatial_skew", name, *(re.sub(r"[^A-Za-z0-9_-]", "_", part) for part in about)]), value)
