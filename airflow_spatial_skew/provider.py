"""What Airflow's provider discovery reads."""

from typing import Any

from airflow_spatial_skew import __version__


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-spatial-skew",
        "name": "Spatial Skew",
        "description": "Balanced, exact spatial joins on Spark, Sedona and Iceberg.",
        "versions": [__version__],
        # The plugin has an entry point instead: one listed here loads only where lazy loading is off.
        "extra-links": [
            "airflow_spatial_skew.operators.links.ReportLink",
            "airflow_spatial_skew.operators.join.HistoryServerLink",
        ],
    }
