"""The report page inside Airflow's API server."""

URL_PREFIX = "/spatial-skew"
LINK_NAME = "Skew report"
LINK_KEY = "spatial_skew_report"
