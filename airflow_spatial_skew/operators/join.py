"""Operators that write a table from spatial inputs."""

from typing import Any

from airflow_spatial_skew.model.join import JoinRequest
from airflow_spatial_skew.model.split import SplitRequest
from airflow_spatial_skew.operators.submit import SparkJobOperator
from airflow_spatial_skew.report.text import describe_join, describe_split


class SpatialJoinOperator(SparkJobOperator):
    """Joins two Iceberg tables into a third, in one commit, and records the run."""

    request_type = JoinRequest

    def describe(self, result: Any) -> str:
        return describe_join(result)


class SplitGeometriesOperator(SparkJobOperator):
    """Cuts giant shapes into pieces that share an id, for other engines' use."""

    request_type = SplitRequest

    def describe(self, result: Any) -> str:
        return describe_split(result)
