"""What Airflow's provider discovery reads."""

from typing import Any

from airflow_spatial_skew import __version__


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-spatial-skew",
        "name": "Spatial Skew",
        "description": "Balanced, exact spatial joins on Spark, Sedona and Iceberg.",
        "versions": [__version__],
        "plugins": [
            {"name": "spatial_skew", "plugin-class": "airflow_spatial_skew.plugin.registration.SpatialSkewPlugin"}
        ],
        "extra-links": ["airflow_spatial_skew.operators.links.ReportLink"],
    }
