"""Functions for users' own PySpark jobs. They change no setting of the session."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TypedDict, Unpack
from uuid import uuid4

from pyspark.sql import DataFrame, SparkSession
from shapely import Geometry

from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.join.request import DistanceUnit, Grid, How, JoinOptions, JoinRequest, Predicate, StrategyName
from airflow_spatial_skew.join.run import Engine, engine_type
from airflow_spatial_skew.join.settings_store import Tuned, apply_stored_settings
from airflow_spatial_skew.join.spec import resolve
from airflow_spatial_skew.layout.append import Append
from airflow_spatial_skew.layout.requests import AppendWithMappingResult
from airflow_spatial_skew.layout.window_job import WindowPlan
from airflow_spatial_skew.query.request import TakeoverOptions
from airflow_spatial_skew.query.takeover import Takeover
from airflow_spatial_skew.runtime.hosted import HostedJob, SessionLake, catalog_of
from airflow_spatial_skew.runtime.launch import SESSION_DEFAULTS, launch_settings
from airflow_spatial_skew.spark.catalyst import Plan
from airflow_spatial_skew.spark.java import choose_java
from airflow_spatial_skew.spark.meter import Watch
from airflow_spatial_skew.spark.session import plain_errors, refuse_spark_connect, ship_code
from airflow_spatial_skew.spark.settings import DRIVER_ENVIRONMENT, WITH_SEDONA
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake
from airflow_spatial_skew.tables.frame_input import FrameInput
from airflow_spatial_skew.tables.java_table import JavaTable
from airflow_spatial_skew.tables.runs import Runs
from airflow_spatial_skew.tables.sources import TASK_BYTES
from airflow_spatial_skew.tables.spark_catalog import catalog_settings, java_properties

log = logging.getLogger(__name__)


class JoinKeywords(TypedDict, total=False):
    """The fields of `JoinOptions`, for editors and type checkers."""

    predicate: Predicate | None
    distance: float | str | None
    distance_unit: DistanceUnit | None
    distance_column: str | None
    k: int | None
    ties: str | None
    crs: str | None
    on: Sequence[str]
    condition: str | None
    how: How
    strategy: StrategyName
    left_geometry: str | None
    right_geometry: str | None
    left_where: str | None
    right_where: str | None
    columns: Sequence[str]
    group_by: Sequence[str]
    aggregates: Sequence[str]
    partitions: int | None
    grid: Grid
    hot_keys: Sequence[str]
    salt_buckets: int | None
    max_output_rows: int
    seed: int


def session_settings(catalog: str | None = None) -> dict[str, str]:
    """For a new session with Sedona and a catalog: `SparkSession.builder.config(map=session_settings())`.

    :param catalog: One in PyIceberg's configuration. Default: the embedded one.
    """
    spec = CatalogSpec.named(catalog)
    if java_properties(spec).system:
        raise BadInput(
            f"A session's settings cannot carry the Glue keys of catalog {spec.name}. Give them to both Python and "
            "Spark in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    choose_java()
    os.environ.update(DRIVER_ENVIRONMENT)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    return launch_settings(spec, WITH_SEDONA, "", {}) | SESSION_DEFAULTS | catalog_settings(spec)


def balance_joins(
    df: DataFrame,
    *,
    strategy: Literal["auto", "partitioned", "broadcast"] = "auto",
    partitions: int | None = None,
    max_output_rows: int | None = None,
    state_namespace: str | None = None,
) -> DataFrame:
    """The same schema and rows, with our engine doing the spatial joins: `balance_joins(spark.sql(query))`.

    The sides of each join are sampled at once. A join that is left to Sedona gives a warning with the reason.
    The options are those of `spatial_join`, for every join.
    """
    refuse_spark_connect(spark := df.sparkSession)
    options = TakeoverOptions.build(strategy=strategy, partitions=partitions, max_output_rows=max_output_rows)
    with plain_errors():
        catalog = next((table[0] for leaf in Plan.analysed(df).leaves() if (table := leaf.table)), "")
        takeover = Takeover(HostedJob(SessionLake(spark, catalog, state_namespace), session=spark), options)
        balanced = takeover.frame(df)
    for join in takeover.joins:
        log.info("%s", join.text) if join.taken_over else warnings.warn(join.text, stacklevel=2)
    for warning in dict.fromkeys(warning for engine in takeover.engines for warning in engine.warnings):
        warnings.warn(warning, stacklevel=2)
    return balanced


def spatial_join(
    left_df: DataFrame, right_df: DataFrame, *, state_namespace: str | None = None, **options: Unpack[JoinKeywords]
) -> DataFrame:
    """Join two DataFrames, as in `spatial_join(pings, zones, predicate="within", columns=["id", "zone"])`.

    Both sides are sampled at once. One that is more than a scan is computed once, and kept for the result.

    :param state_namespace: Where the tables' catalog keeps approved hot keys and stored settings.
    """
    given = JoinOptions.build(**options)
    with plain_errors():
        inputs = _inputs(left_df, right_df, given)
        catalog = next((origin.catalog for each in inputs for origin in each.origins.values()), "")
        job = HostedJob(SessionLake(left_df.sparkSession, catalog, state_namespace), session=left_df.sparkSession)
        return _start(job, inputs, given)[0].frame()


spatial_join.__doc__ = (spatial_join.__doc__ or "") + "".join(
    f":param {name}: {field.description}\n    " for name, field in JoinOptions.model_fields.items()
)


@contextmanager
def recorded_spatial_join(
    left_df: DataFrame,
    right_df: DataFrame,
    *,
    subject: str,
    run_id: str | None = None,
    catalog: str | None = None,
    state_namespace: str | None = None,
    **options: Unpack[JoinKeywords],
) -> Iterator[DataFrame]:
    """`spatial_join`, for a `with` block that computes the result.

    The run is then recorded under the name `subject`, in `catalog` (by default the session's current one).
    """
    spark, given = left_df.sparkSession, JoinOptions.build(**options)
    job = HostedJob(Lake(catalog_of(spark, catalog), state_namespace), run_id or uuid4().hex, session=spark)
    with Watch(job.context) as watch:
        with plain_errors():
            engine, tuned = _start(job, _inputs(left_df, right_df, given), given)
            frame = engine.frame()
        yield frame
        result = tuned.noted(engine.measured(subject, watch))
    Runs(job.lake).record(JoinRequest.kind, job.origin, result)


def _inputs(left: DataFrame, right: DataFrame, options: JoinOptions) -> list[FrameInput]:
    refuse_spark_connect(spark := left.sparkSession)
    if options.strategy != "sedona":
        HostedJob(SessionLake(spark, ""), session=spark).start_workers()
    sides = (("left", left, options.left_where), ("right", right, options.right_where))
    return [FrameInput(f"the {side} DataFrame", frame, where) for side, frame, where in sides]


def _start(job: HostedJob, inputs: list[FrameInput], options: JoinOptions) -> tuple[Engine, Tuned[JoinOptions]]:
    tables = [each.table_in(job.lake) for each in inputs]
    tuned = apply_stored_settings(options, tables, job) if all(tables) else Tuned(options)
    spec = resolve(tuned.request, inputs)
    engine = engine_type(job, spec)(job, spec, inputs)
    for warning in engine.warnings:
        warnings.warn(warning, stacklevel=3)
    return engine, tuned


def read_window(
    spark: SparkSession, table: str, window: Sequence[float] | Geometry | str, geometry: str | None = None
) -> DataFrame:
    """The rows of the table's current snapshot that intersect the window, through the session's own reader.

    `table` is named as in `spark.table`. `window` is (west, south, east, north), a Shapely shape, or WKT. `geometry`
    is by default the column that the table is laid out by.
    """
    from airflow_spatial_skew.layout.window_filter import WindowFilter

    refuse_spark_connect(spark)
    with plain_errors():
        found = JavaTable.named(spark, table)
        plan = WindowPlan.of(found.input, window, geometry)
        job = HostedJob(SessionLake(spark, found.catalog), session=spark)
        rows, warning = plan.rows(job)
        if warning:
            warnings.warn(warning, stacklevel=2)
        ship_code(spark.sparkContext)
        return WindowFilter(plan.window, plan.geometry).of_frame(rows.frame(job), rows.schema)


def append_with_mapping(
    df: DataFrame,
    table: str,
    *,
    state_namespace: str | None = None,
    vertex_counts: bool = False,
    run_id: str | None = None,
) -> AppendWithMappingResult:
    """Append the rows to a laid-out table in one commit. Columns are matched by name, and missing ones are null.

    `table` is named as in `spark.table`. A second call with the same `run_id` writes nothing. `vertex_counts` adds
    the column `layout_vertices`.
    """
    refuse_spark_connect(spark := df.sparkSession)
    with plain_errors():
        rows, found = FrameInput("the DataFrame", df, as_wkb=True), JavaTable.named(spark, table)
        lake = Lake(catalog_of(spark, found.catalog), state_namespace)
        job = HostedJob(lake, run_id or uuid4().hex, session=spark)
        size = min(
            Plan.optimised(df).estimated_bytes, int(job.setting("spark.sql.shuffle.partitions") or 200) * TASK_BYTES
        )
        return Append(job, found.name, rows, vertex_counts).write(size)
