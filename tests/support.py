"""Tables to test on, ways to run the product, and answers that owe nothing to it."""

import json
import math
import os
import subprocess
import textwrap
from collections import Counter
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from airflow_spatial_skew.join.request import JoinRequest
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.runtime.runner import execute
from airflow_spatial_skew.spark.class_archive import saved_archive
from airflow_spatial_skew.spark.java import choose_java
from airflow_spatial_skew.tables.input import Input

ROOT = Path(__file__).parents[1]
choose_java()
CLASS_ARCHIVE = saved_archive()
PLAIN_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable"
"""Jobs this short never earn back the optimising compiler or a concurrent collector."""
LIGHT_JVM = f"{PLAIN_JVM} -XX:SharedArchiveFile={CLASS_ARCHIVE}" if CLASS_ARCHIVE else PLAIN_JVM
THROUGH_SPARK = {"spark.spatial_skew.direct": "false", "spark.spatial_skew.localFiles": "false"}


def shared(*parts):
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"the shared folder has no {'/'.join(parts)}")
    return path


def shared_table(name):
    return pq.read_table(shared("data", f"{name}.parquet"))


def shapes_table(shapes, **columns):
    """`id` and `geom`, from Shapely's objects or WKT."""
    shapes = [shapely.from_wkt(shape) if isinstance(shape, str) else shape for shape in shapes]
    wkb = pa.array(shapely.to_wkb(np.array(shapes, object)), pa.binary())
    return pa.table({"id": pa.array(range(len(shapes)), pa.int64()), "geom": wkb} | columns)


class Columns(Input):
    """An input that has only its metadata."""

    name, schema, declared_crs = "a.b", None, None
    why_spark_must_read = frame = source = None

    def __init__(self, schema, declared_crs=()):
        self.schema, self.declared_crs = schema, dict(declared_crs)


class Bench:
    def __init__(self, lake):
        self.lake, self.namespace, self.spark = lake, f"t{uuid4().hex[:8]}", None
        lake.catalog.create_namespace(self.namespace)

    def name(self, short=None):
        return f"{self.namespace}.{short or 't' + uuid4().hex[:8]}"

    def put(self, rows, short=None, files=1, **options):
        """A new table with these rows. Returns its name."""
        name, step = self.name(short), -(-rows.num_rows // files) or 1
        with self.lake.catalog.create_table_transaction(name, rows.schema, **options) as transaction:
            for start in range(0, rows.num_rows, step):
                transaction.append(rows.slice(start, step))
        return name

    def shapes(self, shapes, **columns):
        return self.put(shapes_table(shapes, **columns))

    def folder(self, short):
        return Path(self.lake.spec.properties["warehouse"].removeprefix("file://"), self.namespace, short)

    def read(self, name):
        return self.lake.table(name).scan().to_arrow()

    def rows(self, name, *columns):
        """The table as a multiset of tuples."""
        table = self.read(name)
        return Counter(zip(*(table[column].to_pylist() for column in columns or table.column_names), strict=True))

    def sql(self, statement):
        """Run Spark SQL as another writer would. Tables are `embedded.<name>`."""
        return self.spark.sql(statement).collect()

    def run(self, request, **job):
        """Any request, in this process."""
        return execute(request, Job(self.lake, **job))

    def join(self, left, right, output=None, job=None, **options):
        return self.run(
            JoinRequest.build(left=left, right=right, output=output or self.name(), **options), **(job or {})
        )

    def pairs(self, left, right, job=None, **options):
        """The joined ids."""
        columns = ["id"] if options.get("how") in ("semi", "anti") else ["id", "id_right"]
        return self.rows(self.join(left, right, job=job, columns=columns, **options).subject)

    def command(self, *arguments, env=None):
        """`spatial-skew` in a process of its own."""
        line = ["spatial-skew", *map(str, arguments), "--state-namespace", self.lake.state_namespace]
        return subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}))

    def json(self, *arguments):
        done = self.command(*arguments, "--json")
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)


def great_circle_meters(one, other):
    def on_sphere(point):
        lon, lat = math.radians(point.x), math.radians(point.y)
        return np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])

    a, b = on_sphere(one), on_sphere(other)
    return 6_371_008.8 * math.atan2(np.linalg.norm(np.cross(a, b)), a @ b)


def nested_loop(left, right, predicate="intersects", how="inner", distance=None, also=None):
    """The row numbers that Shapely's test of every pair gives. `also(i, j)` is a further test."""
    left, right = (
        np.array([shapely.from_wkt(s) if isinstance(s, str) else s for s in side], object) for side in (left, right)
    )
    holds = np.ones((len(left), len(right)), bool)
    if predicate:
        with np.errstate(all="ignore"):
            holds = getattr(shapely, predicate)(
                left[:, None], right[None, :], *([distance] if predicate == "dwithin" else [])
            )
        holds &= ~shapely.is_empty(left)[:, None] & ~shapely.is_empty(right)
    pairs = [(i, j) for i, j in np.argwhere(holds).tolist() if also is None or also(i, j)]
    lone_left = set(range(len(left))) - {i for i, _ in pairs}
    lone_right = set(range(len(right))) - {j for _, j in pairs}
    if how in ("semi", "anti"):
        return Counter((i,) for i in range(len(left)) if (i in lone_left) == (how == "anti"))
    pairs += [(i, None) for i in lone_left if how in ("left", "full")]
    return Counter(pairs + [(None, j) for j in lone_right if how in ("right", "full")])


def load_dag(source, name=None):
    """The DAG `dag` of a file that is written into Airflow's DAG folder, where `dag.test()` needs it."""
    path = Path(os.environ["AIRFLOW__CORE__DAGS_FOLDER"]) / f"{name or 'dag_' + uuid4().hex[:8]}.py"
    for other in path.parent.glob("*.py"):  # Airflow parses the whole folder for each run.
        other.unlink()
    path.write_text(textwrap.dedent(source))
    spec = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.dag


def task_states(dag_run):
    return {task.task_id: task.state for task in dag_run.get_task_instances()}
