"""Commands that join tables."""

from airflow_spatial_skew.cli.support import Shell, command
from airflow_spatial_skew.model.join import JoinRequest


@command("join", JoinRequest, "left", "right", "output", spark=True)
def join(request: JoinRequest, shell: Shell) -> None:
    """Join the tables LEFT and RIGHT into OUTPUT, in one commit, and record the run."""
    from airflow_spatial_skew.report.text import describe_join

    result = shell.execute(request)
    shell.show(result, describe_join(result))


COMMANDS = [join]
