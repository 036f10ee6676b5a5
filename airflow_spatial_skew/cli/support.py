"""What all commands share: options from a request's fields, the catalog, Spark, and how results are shown."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin
from uuid import uuid4

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from airflow_spatial_skew.cli.progress import showing_progress
from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.models import Request

if TYPE_CHECKING:
    from airflow_spatial_skew.runtime.job import Job
    from airflow_spatial_skew.tables.catalog import Lake

Q = TypeVar("Q", bound=Request)


@dataclass
class Shell:
    """The options that are not part of a request."""

    catalog: str | None
    state_namespace: str | None
    as_json: bool
    master: str | None = None
    conf: Sequence[str] = ()
    hosted: bool = False
    given_run_id: str | None = None

    @cached_property
    def lake(self) -> "Lake":
        from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake

        if self.hosted:
            from pyspark.sql import SparkSession

            from airflow_spatial_skew.runtime.hosted import catalog_of

            return Lake(catalog_of(SparkSession.builder.getOrCreate(), self.catalog), self.state_namespace)
        return Lake(CatalogSpec.named(self.catalog), self.state_namespace)

    def execute(self, request: Request, asked: Request | None = None) -> Any:
        """Run a job in this process, and return its result. `asked` is what the request was worked out from."""
        from airflow_spatial_skew.runtime.runner import execute, recorded_result

        with self.job() as job, showing_progress(job):
            job.request = (asked or request).digest
            return (self.given_run_id and recorded_result(request, job)) or execute(request, job)

    @contextmanager
    def job(self) -> Iterator["Job"]:
        from airflow_spatial_skew.runtime.job import Job
        from airflow_spatial_skew.runtime.launch import choose_master

        if malformed := [setting for setting in self.conf if "=" not in setting]:
            raise BadInput(f"--conf {malformed[0]} has no value. Write it as --conf KEY=VALUE.")
        conf, run_id = dict(setting.split("=", 1) for setting in self.conf), self.given_run_id or uuid4().hex
        if self.hosted:
            from airflow_spatial_skew.runtime.hosted import HostedJob

            yield HostedJob(self.lake, run_id, conf=conf, returns_rows=False)
            return
        master = choose_master(self.lake.spec, self.master or conf.get("spark.master"), "--master")
        # The JVM inherits this descriptor and prints to it, which would spoil --json.
        sys.stdout.flush()
        saved = os.dup(1)
        os.dup2(2, 1)
        try:
            yield (job := Job(self.lake, run_id, master=master, conf=conf))
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        if "context" in vars(job):
            from airflow_spatial_skew.cli.rehearsal import rehearse_later

            rehearse_later(job)

    def show(self, result: BaseModel | dict[str, Any], text: str, failed: bool = False) -> None:
        """Print the result. A failed check or a fired alert ends the command with status 1."""
        data = result.model_dump(mode="json") if isinstance(result, BaseModel) else result
        click.echo(json.dumps(data, default=str) if self.as_json else text)
        if failed:
            raise click.exceptions.Exit(1)


def command(
    name: str,
    request_type: type[Q],
    *positional: str,
    spark: bool = False,
    reading: Mapping[str, Callable[[str], str]] | None = None,
) -> Callable[[Callable[[Q, Shell], None]], click.Command]:
    """A command with an argument or option for each field of the request. `reading` converts some as typed."""

    def decorate(function: Callable[[Q, Shell], None]) -> click.Command:
        fields = request_type.model_fields

        @wraps(function)
        def callback(**values: Any) -> None:
            shell = Shell(**{key: values.pop(key) for key in list(values) if key not in fields})
            # A list may be given with commas, or by repeating its option.
            given = {
                key: ",".join(value) or None if isinstance(value, tuple) else value for key, value in values.items()
            }
            given |= {key: read(values[key]) for key, read in (reading or {}).items()}
            function(request_type.build(**given), shell)

        params: list[click.Parameter] = [
            click.Argument([key], required=fields[key].is_required()) for key in positional
        ]
        params += [_option(key, field) for key, field in fields.items() if key not in positional]
        return click.Command(name, callback=callback, params=params + _shell_options(spark), help=function.__doc__)

    return decorate


def _option(name: str, field: FieldInfo) -> click.Option:
    flag, text = f"--{name.replace('_', '-')}", field.description or ""
    if field.annotation is bool:
        return click.Option(
            [f"{flag}/--no-{flag[2:]}" if field.default else flag], is_flag=True, default=None, help=text
        )
    if not field.is_required() and field.default not in (None, []):
        text += f" Default: {field.default}."
    values = "|".join(_literals(field.annotation))
    many = get_origin(field.annotation) is list
    metavar = f"[{values}]" if values else "A,B" if many else "VALUE"
    return click.Option([flag], help=text, metavar=metavar, multiple=many, required=field.is_required())


def _literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for member in get_args(annotation) for value in _literals(member)]


def _shell_options(spark: bool) -> list[click.Parameter]:
    options: list[click.Parameter] = [
        click.Option(["--catalog"], help="A catalog in PyIceberg's configuration. Default: the embedded one."),
        click.Option(["--state-namespace"], help="Where runs and other state are kept. Default: spatial_skew."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
    ]
    if spark:
        options.append(click.Option(["--master"], help="Spark's master. Default: local[*], for a local catalog."))
        options.append(click.Option(["--conf"], multiple=True, metavar="KEY=VALUE", help="A Spark setting."))
        options.append(click.Option(["--hosted"], is_flag=True, help="Use the Spark session and catalog found here."))
        options.append(
            click.Option(["--run-id", "given_run_id"], help="With the same id again, nothing is written twice.")
        )
    return options
