"""The command that writes a run's page."""

from airflow_spatial_skew.cli.support import Shell, command
from airflow_spatial_skew.model.report import ReportRequest


@command("report", ReportRequest, "run")
def report(request: ReportRequest, shell: Shell) -> None:
    """Write one HTML page about RUN: a join's or tuning run's id, or an output table. Default: the latest join."""
    from airflow_spatial_skew.report.page import write_report

    path = write_report(shell.lake, request).resolve()
    shell.show({"path": str(path)}, f"Wrote {path}. It opens in a browser, with no network.")


COMMANDS = [report]
