"""Operators that write a table from spatial inputs."""

from typing import Any

from airflow.sdk import Context

from airflow_spatial_skew.model.base import Result
from airflow_spatial_skew.model.join import JoinRequest
from airflow_spatial_skew.model.split import SplitRequest
from airflow_spatial_skew.operators.links import ReportLink
from airflow_spatial_skew.operators.metrics import emit_gauge
from airflow_spatial_skew.operators.submit import SparkJobOperator
from airflow_spatial_skew.report.text import describe_join, describe_split


class SpatialJoinOperator(SparkJobOperator):
    """Joins two Iceberg tables into a third, in one commit, and records the run."""

    request_type = JoinRequest
    operator_extra_links = (ReportLink(),)

    def run_job(self, context: Context) -> Result:
        result = super().run_job(context)
        emit_gauge("balance_ratio", result.balance_ratio, result.subject)
        return result

    def describe(self, result: Any) -> str:
        return describe_join(result)


class SplitGeometriesOperator(SparkJobOperator):
    """Cuts giant shapes into pieces that share an id, for other engines' use."""

    request_type = SplitRequest

    def describe(self, result: Any) -> str:
        return describe_split(result)
