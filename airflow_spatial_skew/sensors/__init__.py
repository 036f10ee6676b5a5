"""Airflow sensors. Importing them loads no PySpark, PyArrow or PyIceberg."""

from airflow_spatial_skew.lazy import lazy_exports

__getattr__ = lazy_exports(
    __name__,
    {
        "HotSetGrowthSensor": "hot_keys",
        "BalanceTrendSensor": "hot_keys",
        "MappingDriftSensor": "layout",
    },
)
