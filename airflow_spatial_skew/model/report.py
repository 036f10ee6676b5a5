"""What a report is asked to show."""

from pydantic import Field

from airflow_spatial_skew.model.limits import BalanceLimits


class ReportRequest(BalanceLimits):
    run: str | None = Field(None, description="A join's or tuning run's id, or an output table. Default: the latest.")
    before: str | None = Field(None, description="The join to compare with. Default: the one before, into that table.")
    output: str = Field("spatial-skew-report.html", description="The file to write.")
