"""Commands that judge a run."""

from airflow_spatial_skew.cli.support import Shell, command
from airflow_spatial_skew.model.balance import CheckRequest


@command("check", CheckRequest, "run")
def check(request: CheckRequest, shell: Shell) -> None:
    """Exit with 1 if the join RUN (a run id, or an output table) had a straggler."""
    from airflow_spatial_skew.jobs import check

    verdict = check.check(request, shell.lake)
    shell.show(verdict, verdict.message, verdict.fails)


COMMANDS = [check]
