"""The join as a function, for users' own PySpark jobs."""

import warnings
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructField, StructType

from airflow_spatial_skew.cluster.exchange import Post
from airflow_spatial_skew.cluster.frame_source import FrameSource
from airflow_spatial_skew.cluster.frames import spark_schema, to_frame
from airflow_spatial_skew.cluster.session import plain_errors
from airflow_spatial_skew.cluster.settings import TIME_ZONE
from airflow_spatial_skew.join.spec import Described, JoinSpec, resolve
from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.model.join import JoinOptions


def spatial_join(left_df: DataFrame, right_df: DataFrame, **options: Any) -> DataFrame:
    """Join two DataFrames, with the options of `JoinOptions`.

    Both sides are sampled at once, and read again when the result is computed. Cache one that is costly to compute,
    or that can give other rows the second time.
    """
    request, spark = JoinOptions.build(**options), left_df.sparkSession
    if type(left_df).__module__.startswith("pyspark.sql.connect"):
        raise BadInput("spatial_join needs a classic Spark session, not Spark Connect. Run it with spark-submit.")
    with plain_errors():
        frames = [
            frame.where(F.expr(where)) if where else frame
            for frame, where in ((left_df, request.left_where), (right_df, request.right_where))
        ]
        sources = [
            FrameSource(f"the {side} DataFrame", frame, _nullable(to_arrow_schema(frame.schema)))
            for side, frame in zip(("left", "right"), frames, strict=True)
        ]
        spec = resolve(request, *(Described(source.label, source.schema, {}) for source in sources))
        if request.strategy == "sedona":
            from airflow_spatial_skew.join.sedona import SedonaJoin

            return SedonaJoin(spec, frames).frame()
        from airflow_spatial_skew.join.engine import Cluster, Join

        in_utc = spark.conf.get(TIME_ZONE) in ("UTC", "Etc/UTC")
        join = Join(Cluster(spark.sparkContext, lambda: spark, Post(), in_utc), spec, sources)
        for warning in join.warnings:
            warnings.warn(warning, stacklevel=2)
        return to_frame(spark, join.run(iter), _output_types(spec, frames))


def _nullable(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, field.type) for field in schema])


def _output_types(spec: JoinSpec, frames: list[DataFrame]) -> StructType:
    """A column that passes through keeps its Spark type, which can say more than Arrow's."""
    passing = {
        column.name: frames[side].schema[name]
        for column in spec.joined
        for side, name in enumerate(column.sources)
        if name and None in column.sources and (not spec.group_by or column.name in spec.group_by)
    }
    fields = [passing.get(field.name) or spark_schema(pa.schema([field]))[0] for field in spec.output_schema]
    names = spec.output_schema.names
    return StructType([StructField(name, f.dataType, True, f.metadata) for name, f in zip(names, fields, strict=True)])
