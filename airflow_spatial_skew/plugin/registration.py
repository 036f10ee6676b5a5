"""What Airflow loads as a plugin. Every task and scheduler does so, which is why the web parts wait until asked for."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_spatial_skew.plugin import URL_PREFIX


async def _serve(scope: Any, receive: Any, send: Any) -> None:
    from airflow_spatial_skew.plugin.app import app

    await app(scope, receive, send)


class SpatialSkewPlugin(AirflowPlugin):
    name = "spatial_skew"
    fastapi_apps = [{"app": _serve, "url_prefix": URL_PREFIX, "name": "Spatial skew reports"}]
