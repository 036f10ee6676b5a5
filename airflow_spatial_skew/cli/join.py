"""Commands that join tables and judge the joins."""

from airflow_spatial_skew.cli.support import Shell, command
from airflow_spatial_skew.model.balance import CheckRequest
from airflow_spatial_skew.model.join import JoinRequest


@command("join", JoinRequest, "left", "right", "output", spark=True)
def join(request: JoinRequest, shell: Shell) -> None:
    """Join the tables LEFT and RIGHT into OUTPUT, in one commit, and record the run."""
    from airflow_spatial_skew.report.text import describe_join

    result = shell.execute(request)
    shell.show(result, describe_join(result))


@command("check", CheckRequest, "run")
def check(request: CheckRequest, shell: Shell) -> None:
    """Exit with 1 if the join RUN (a run id, or an output table) had a straggler."""
    from airflow_spatial_skew.jobs import check

    verdict = check.check(request, shell.lake)
    shell.show(verdict, verdict.message, verdict.fails)


COMMANDS = [join, check]
