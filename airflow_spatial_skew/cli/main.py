"""The entry point. Exit status: 0 fine, 1 a check failed or an alert fired, 2 bad input, 3 any other failure."""

import atexit
import gc
import logging
import os
import sys
import traceback

import click

from airflow_spatial_skew import __version__
from airflow_spatial_skew.cli import demo, diagnose, doctor, hot_keys, join, layout, report, tune
from airflow_spatial_skew.errors import SpatialSkewError
from airflow_spatial_skew.spark.worker import collect_garbage_seldom

_COMMANDS = [
    each for module in (demo, join, diagnose, hot_keys, layout, tune, report, doctor) for each in module.COMMANDS
]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Balanced, exact spatial joins on Spark and Iceberg."""


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.getLogger("airflow_spatial_skew").setLevel(logging.INFO)
    if "pyspark" not in sys.modules:  # Else the process is a host's.
        collect_garbage_seldom()
        atexit.register(gc.freeze)  # Python's last search for garbage takes most of a second.
    try:
        cli()
    except SystemExit as stop:
        if stop.code:  # Hosts such as Databricks take even an exit with 0 for a failure.
            raise
    except SpatialSkewError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
    except Exception as error:
        if os.environ.get("SPATIAL_SKEW_DEBUG"):
            traceback.print_exc()
        cause = " ".join(str(error).strip().splitlines()[:2])
        click.echo(f"Error: {type(error).__name__}: {cause}\nSet SPATIAL_SKEW_DEBUG=1 for the stack trace.", err=True)
        sys.exit(SpatialSkewError.exit_status)
