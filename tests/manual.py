"""The manual's code samples, with a test's own tables in place of the ones that they name."""

import re
import shlex
import textwrap
from pathlib import Path

from click.testing import CliRunner
from support import ROOT, load_dag

from airflow_spatial_skew.cli.main import cli


def samples(page, language, tables=None):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [re.sub(r"\b(fleet|reference)\.", f"{tables.namespace}.", each) for each in found] if tables else found


def run_commands(tables, sample):
    """Each line's exit status and output. They run in this process, and so share its Spark."""
    results = []
    for line in sample.splitlines():
        command, _, target = line.partition(" #")[0].partition(" > ")
        arguments = [*shlex.split(command)[1:], "--state-namespace", tables.lake.state_namespace]
        results.append(CliRunner().invoke(cli, arguments, catch_exceptions=False))
        if target:
            Path(target.strip()).write_text(results[-1].stdout)
    return results


def in_a_dag(tables, tasks, **default_args):
    default_args |= {"state_namespace": tables.lake.state_namespace}
    head = f"from airflow.sdk import DAG\nwith DAG({tables.namespace!r}, default_args={default_args!r}) as dag:\n"
    return load_dag(head + textwrap.indent(tasks, "    "))
