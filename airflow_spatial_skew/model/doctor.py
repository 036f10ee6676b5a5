"""What the set-up check found."""

from airflow_spatial_skew.model.base import Model


class Check(Model):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


class Checkup(Model):
    checks: list[Check]
