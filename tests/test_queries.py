"""`balance_joins` gives the schema and the rows of Sedona's nested loop."""

import os
import random
import warnings
from collections import Counter
from datetime import date

import pytest
import shapely
from pyspark.sql import functions as F
from support import Bench, shapes_table

from airflow_spatial_skew import balance_joins
from airflow_spatial_skew.query.request import TakeoverOptions
from airflow_spatial_skew.query.takeover import Takeover
from airflow_spatial_skew.runtime.hosted import HostedJob, SessionLake
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.catalyst import Plan
from airflow_spatial_skew.spark.column_types import fields_of, geometry_crs
from airflow_spatial_skew.spark.internals import copy_of
from airflow_spatial_skew.spark.settings import WITH_SEDONA
from airflow_spatial_skew.tables.catalog import CatalogSpec, Lake


def any_shape(rng):
    x, y, size = rng.randrange(6), rng.randrange(6), rng.randint(1, 3)
    shapes = [
        shapely.Point(x, y),
        shapely.box(x, y, x + size, y + size),
        shapely.LineString([(x, y), (x + size, y + 1)]),
    ]
    return rng.choices([*shapes, None, shapely.Point(), shapely.Polygon()], [6, 6, 4, 1, 1, 1])[0]


def any_table(seed, rows):
    rng = random.Random(seed)

    def column(*values):
        return rng.choices(values, k=rows)

    shapes = [any_shape(rng) for _ in range(rows)]
    return shapes_table(
        shapes,
        empty=shapely.is_empty(shapes).astype(int),
        x=column(0.0, 1.0, 2.5, 4.0, 5.0, None),
        k=column(1, 2, 3, None),
        s=column("a", "ab", "it's", None),
        day=column(date(2026, 3, 1), date(2026, 3, 2), None),
        radius=column(0.0, 1.0, 1.0, 2.0, 2.5, -1.0, float("nan"), 1e9, None),
    )


@pytest.fixture(scope="module")
def names():
    tables = Bench(Lake(CatalogSpec.embedded()))
    return {"a": tables.put(any_table(1, 60), files=2), "b": tables.put(any_table(2, 40), files=2)}


@pytest.fixture(scope="module")
def loop(spark):
    """Sedona's own joins are nested loops here."""
    # Not a copy: Sedona's planner would go on reading the settings of the session that it was copied from.
    session = Job(Lake(CatalogSpec.embedded()), jars=WITH_SEDONA).spark
    session.conf.set("sedona.join.optimizationmode", "none")
    session.conf.set("spark.sql.shuffle.partitions", "2")
    points = session.sql("SELECT ST_Point(id, 0) AS g FROM range(2)")
    joined = points.alias("a").join(points.alias("b"), F.expr("ST_Intersects(a.g, b.g)"))
    assert "NestedLoop" in joined._jdf.queryExecution().sparkPlan().toString()
    return session


def with_views(session, names, where="true"):
    for view, name in names.items():
        rows = f"SELECT *, ST_GeomFromWKB(geom) AS g FROM embedded.{name} WHERE {where}"
        session.sql(f"CREATE OR REPLACE TEMP VIEW {view} AS {rows}")
    return session


@pytest.fixture
def session(loop, names):
    """Without empty shapes, which Sedona's nested loop can put at a distance of 0."""
    return with_views(loop, names, "empty = 0")


def rows_of(frame):
    fields = fields_of(frame)
    shown = (
        f"ST_AsEWKT(c{at})" if geometry_crs(field) is not None else f"cast(c{at} AS string)"
        for at, field in enumerate(fields)
    )
    return Counter(map(tuple, frame.toDF(*(f"c{at}" for at in range(len(fields)))).selectExpr(*shown).collect()))


def check(query, **options):
    """Returns the joins."""
    spark = query.sparkSession
    takeover = Takeover(HostedJob(SessionLake(spark, "embedded"), session=spark), TakeoverOptions.build(**options))
    balanced = takeover.frame(query)
    assert fields_of(balanced) == fields_of(query)
    assert rows_of(balanced) == rows_of(query)
    if all(join.taken_over for join in takeover.joins):
        assert "NestedLoop" not in str(balanced._jdf.queryExecution().sparkPlan().toString())
    return takeover.joins


NAMES = ["Intersects", "Contains", "Within", "Covers", "CoveredBy", "Touches", "Crosses", "Overlaps", "Equals"]
TESTS = [
    *(f"ST_{name}({{}}, {{}})" for name in NAMES),
    "ST_DWithin({}, {}, 1)",
    "ST_DWithin({}, {}, b.radius)",
    "ST_Distance({}, {}) < 1",
    "2 >= ST_Distance({}, {})",
    "ST_Distance({}, {}) < a.radius",
    "ST_Distance({}, {}) <= b.radius * 2",
    "ST_DistanceSphere({}, {}) < 120000",
    "ST_DWithin({}, {}, a.k * 100000, true)",
]
SHAPES = ["{0}.g", "{0}.g", "ST_GeomFromWKB({0}.geom)", "ST_Point({0}.x, {0}.k)", "ST_Translate({0}.g, 1, 0)"]
BESIDE = [
    "",
    "a.k = b.k",
    "a.day <= b.day",
    "abs(a.x - b.x) < 2",
    "a.k > 1",
    "b.s LIKE 'a%'",
    "a.k + 1 = b.k AND a.s <> b.s",
]
BESIDE += ["ST_Area(ST_Intersection(a.g, ST_Envelope(b.g))) < 2", "a.x = b.x", "(a.k = 1 OR b.k IS NULL)"]
FILTERS = [
    "true",
    "a.day = '2026-03-01'",
    "a.k IN (1, 2) AND a.x < 5",
    "length(a.s) > 1",
    "a.k < (SELECT avg(k) FROM b)",
]
SELECTS = ["a.id, b.id", "*", "count(*)", "b.k, count(a.id), max(a.s)", "a.g, b.s AS name, ST_Area(b.g)"]
FORMS = [
    *(
        f"SELECT {{select}} FROM a {how} JOIN b ON {{on}} WHERE {{where}} GROUP BY"
        for how in ("", "LEFT", "RIGHT", "FULL")
    ),
    "SELECT {select} FROM a, b WHERE {on} AND {where} GROUP BY",
    "SELECT a.* FROM a WHERE {where} AND EXISTS (SELECT 1 FROM b WHERE {on})",
    "SELECT count(*) FROM a WHERE {where} AND NOT EXISTS (SELECT 1 FROM b WHERE {on})",
    "SELECT a.id, a.g FROM a LEFT ANTI JOIN b ON {on}",
    "SELECT a.id FROM a WHERE a.k = 1 OR EXISTS (SELECT 1 FROM b WHERE {on})",
]


def drawn_query(seed):
    """The first seeds go through every test and every form."""
    rng, test = random.Random(seed), TESTS[seed % len(TESTS)]
    shapes = [rng.choice(SHAPES).format(side) for side in rng.sample("ab", 2)]
    on = " AND ".join(filter(None, [test.format(*shapes), BESIDE[seed % len(BESIDE)]]))
    select = rng.choice(SELECTS)
    text = FORMS[seed % len(FORMS)].format(select=select, on=on, where=rng.choice(FILTERS))
    return text + " b.k" if text.endswith(" BY") and "max" in select else text.removesuffix(" GROUP BY")


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("QUERY_SEEDS", "27").split(":"))))
def test_a_drawn_query_gives_the_rows_of_sedonas_nested_loop(session, names, seed):
    options = {"strategy": "partitioned", "partitions": 3} if seed // 2 % 2 else {}
    print(text := drawn_query(seed))
    if seed % len(TESTS) < len(NAMES):
        with_views(session, names)
    assert [join.taken_over for join in check(session.sql(text), **options)] == [True]


@pytest.mark.parametrize(
    ("text", "joins"),
    [
        (
            "WITH near AS (SELECT a.id, b.g FROM a JOIN b ON ST_Within(a.g, b.g)) "
            "SELECT near.id, c.id FROM near LEFT JOIN a c ON ST_Touches(near.g, c.g) AND c.id > near.id",
            2,
        ),
        (
            "SELECT a.id, count(*), max(ST_Distance(b.g, a.g)), min(ST_Distance(a.g, ST_Centroid(b.g))) "
            "FROM a LEFT JOIN b ON ST_DWithin(a.g, b.g, 2.5) GROUP BY a.id",
            1,
        ),
        ("SELECT a.id, b.id FROM a LEFT JOIN b ON ST_DWithin(a.g, ST_Point(1, 1), 2) AND ST_Within(a.g, b.g)", 1),
        ("SELECT id FROM a WHERE x > (SELECT avg(a.x) FROM a JOIN b ON ST_Touches(a.g, b.g))", 1),
        ("SELECT id, (SELECT count(*) FROM b WHERE ST_Within(a.g, b.g)) AS zones FROM a", 1),
        (
            "SELECT top.ID, b.id, row_number() OVER (PARTITION BY top.id ORDER BY b.id) "
            "FROM (SELECT * FROM a ORDER BY id DESC LIMIT 20) top JOIN b ON ST_Intersects(top.g, b.g) "
            "UNION ALL SELECT x.id, y.id, 0 FROM b x JOIN b y ON ST_Contains(x.g, y.g)",
            2,
        ),
    ],
    ids=["chained", "distance", "a constant shape", "scalar subquery", "correlated subquery", "top, window and union"],
)
def test_joins_are_found_anywhere_in_a_query(session, text, joins):
    assert [join.taken_over for join in check(session.sql(text), strategy="partitioned", partitions=2)] == [
        True
    ] * joins


@pytest.mark.parametrize(
    ("on", "reason"),
    [
        ("ST_Disjoint(a.g, b.g)", "no spatial test of ours"),
        ("ST_Intersects(a.g, b.g) OR a.k = b.k", "no spatial test of ours"),
        ("ST_DWithin(a.g, b.g, a.x + b.x)", "its distance depends on both sides"),
    ],
)
def test_a_join_that_is_not_ours_is_left_to_sedona_with_the_reason(session, on, reason):
    query = session.sql(f"SELECT a.id, b.id FROM a JOIN b ON {on}")
    with pytest.warns(UserWarning, match=f"Left to Spark and Sedona the inner join of .*: {reason}"):
        assert balance_joins(query) is query


def test_sedonas_meters_hold_between_centroids_and_over_the_pole(session):
    places = "(1, 'POINT (10 95)'), (2, 'POINT (-170 85.001)'), (3, 'LINESTRING (0 0, 20 0)'), (4, 'POINT (370 0)')"
    view = f"(SELECT id, ST_GeomFromWKT(wkt) AS g FROM VALUES {places} AS t(id, wkt))"
    query = session.sql(f"SELECT p.id, q.id FROM {view} p JOIN {view} q ON ST_DistanceSphere(p.g, q.g) < 1000")
    assert [join.taken_over for join in check(query)] == [True]
    assert query.count() > 4


def test_geometry_keeps_its_srid_and_every_ordinate_and_a_frame_stays_usable(session):
    shapes = session.sql("SELECT id, ST_GeomFromEWKT('SRID=3857;POINT ZM (' || id || ' 1 3 4)') AS g FROM range(4)")
    shapes = shapes.withColumn("listed", F.array("g")).withMetadata("id", {"comment": "mine"})
    zones = session.table("b").selectExpr("id AS zone", "g AS outline")
    query = shapes.join(zones, F.expr("ST_Intersects(g, outline)")).orderBy(F.desc("zone"), "id")

    with warnings.catch_warnings(action="error", category=UserWarning):
        balanced = balance_joins(query)

    def shown(frame):
        return frame.select(shapes.id, "zone", F.expr("ST_M(g) + ST_M(listed[0]) + ST_SRID(g)")).collect()

    assert fields_of(balanced) == fields_of(query)
    assert shown(balanced) == shown(query) != []
    assert balanced.join(shapes, "id").count() == query.count()


def test_a_costly_or_random_side_is_computed_once(session):
    calls = session.sparkContext.accumulator(0)

    def anywhere(_):
        calls.add(1)
        return random.SystemRandom().uniform(0, 6)

    points = session.range(200).select("id", F.udf(anywhere, "double").asNondeterministic()("id").alias("at"))
    query = points.join(session.table("b").selectExpr("g"), F.expr("ST_Within(ST_Point(at, 2.5), g)"), "left")

    rows = balance_joins(query, strategy="partitioned").selectExpr("id", "at", "ST_Within(ST_Point(at, 2.5), g)")

    ids, places, holds = zip(*rows.collect(), strict=True)
    assert (calls.value, len(set(ids)), len(set(places)), set(holds) - {None}) == (200, 200, 200, {True})


def test_runtime_filters_and_python_functions_around_the_join_change_no_row(session, bench):
    days = f"embedded.{bench.name()}"
    session.sql(f"CREATE TABLE {days} PARTITIONED BY (k) AS SELECT id, k, geom FROM a")
    session.udf.register("doubled", lambda value: 2 * (value or 0), "long")
    joined = f"{days} d JOIN b ON d.k = b.k AND ST_Intersects(ST_GeomFromWKB(d.geom), b.g) AND doubled(d.id) > b.id"
    query = session.sql(f"SELECT doubled(d.id), b.id FROM {joined} WHERE b.s = 'a'")
    assert "dynamicpruning" in Plan.optimised(query).java.toString()
    assert [join.taken_over for join in check(query)] == [True]


def test_plain_scans_skip_sedonas_type_and_sparks_reader(session):
    on = "ST_Within(ST_Point(a.x, a.x), b.g) AND a.k = b.k WHERE a.day > '2026-03-01' AND b.s IN ('a', 'ab')"
    [join] = check(session.sql(f"SELECT a.g, b.g, b.day FROM a JOIN b ON {on}"))
    assert (join.left.reader, join.right.reader) == ("direct", "direct")


@pytest.mark.parametrize(
    "on", ["ST_KNN(p.g, q.g, 3, false)", "ST_KNN(q.g, p.g, 2) AND p.id > q.id", "ST_KNN(p.g, q.g, 2, true)"]
)
def test_st_knn_gives_sedonas_rows(spark, on):
    """Sedona has no nested loop for it. Its own join is right in one partition, and these shapes have no ties."""
    spark = copy_of(spark)
    spark.conf.set("sedona.join.numpartition", "1")
    points = "(SELECT id, ST_Point(sin(id) * 20, cos(id * 3) * 20) AS g FROM range(40))"
    lines = "(SELECT id, ST_MakeLine(ST_Point(id, tan(id) % 9), ST_Point(id + 0.3, id / 7)) AS g FROM range(-15, 15))"
    query = spark.sql(f"SELECT p.id, q.id, ST_Distance(p.g, q.g) FROM {points} p JOIN {lines} q ON {on}")
    assert [join.taken_over for join in check(query, strategy="partitioned", partitions=3)] == [True]


@pytest.mark.parametrize("how", ["LEFT", "", "FULL"])
def test_a_total_of_a_joins_distances_is_sedonas_though_the_shapes_stay_in_our_tasks(loop, how):
    point = "ST_Point(sin(id * {0}) * 20, cos(id * 3 + {0}) * 20)"
    kinds = "CASE id % 3 WHEN 0 THEN p WHEN 1 THEN ST_MakeLine(p, ST_Translate(p, sin(id), 2)) ELSE ST_Buffer(p, 2) END"
    p, q = (f"(SELECT id, {kinds} AS g FROM (SELECT id, {point.format(at)} AS p FROM range(90)))" for at in (1, 7))
    joined = f"FROM {p} p {how} JOIN {q} q ON ST_DWithin(p.g, q.g, 3) AND p.id <> q.id GROUP BY 1"
    totals = "round(avg(ST_Distance(q.g, p.g)), 12), round(sum(ST_Distance(p.g, q.g)), 12) + count(q.id)"
    check(query := loop.sql(f"SELECT p.id, {totals} {joined}"))
    assert not groups_in_spark(query)
    check(loop.sql(f"SELECT p.id, {totals}, max(ST_Distance(p.g, q.g)) {joined}"))


def groups_in_spark(query, **options):
    return any(step.kind == "Aggregate" for step in Plan.optimised(balance_joins(query, **options)).walk())


SIMPLE_TOTALS = "count(*) + 1, count(1), count(a.s), min(a.s), max(a.day), max(a.radius), sum(a.x), round(avg(a.x), 9)"


@pytest.mark.parametrize(
    ("select", "join", "keys", "is_ours"),
    [
        (f"b.k + 1, {SIMPLE_TOTALS}", "FULL JOIN b ON a.k = b.k AND", "b.k, b.s, a.day HAVING count(*) > 1", True),
        ("a.id, count(*), min(b.radius), avg(b.radius) > 1", "JOIN b ON a.id < b.id AND", "a.id, a.id", True),
        ("b.s, count(a.id)", "RIGHT JOIN b ON abs(a.x - b.x) < 2 AND", "b.s", True),
        ("a.k, count(*), max(a.x)", "ANTI JOIN b ON a.k = b.k AND", "a.k", True),
        ("b.s, count(a.id)", "JOIN b ON abs(a.x - b.x) < 2 AND", "b.s", False),
        ("b.s, count(DISTINCT a.k)", "JOIN b ON", "b.s", False),
        ("b.s, count(*) FILTER (WHERE a.k > 1)", "JOIN b ON", "b.s", False),
        ("b.s, sum(a.k), count(a.g), count(a.k, a.x)", "JOIN b ON", "b.s", False),
        ("b.radius, count(*)", "JOIN b ON", "b.radius", False),
    ],
)
def test_our_tasks_compute_a_simple_group_by_and_spark_any_other(session, select, join, keys, is_ours):
    query = session.sql(f"SELECT {select} FROM a {join} ST_Intersects(a.g, b.g) GROUP BY {keys}")
    check(query, strategy="partitioned", partitions=40 if "FULL" in join else 2)
    assert groups_in_spark(query) != is_ours


def test_an_unmatched_rows_distance_to_a_default_shape_is_not_null(session):
    shape = "coalesce(b.g, ST_Point(99, 99))"
    joined = f"FROM a LEFT JOIN b ON ST_DWithin(a.g, {shape}, 0.1) AND a.k = b.k GROUP BY a.id"
    check(session.sql(f"SELECT a.id, round(avg(ST_Distance(a.g, {shape})), 9) {joined}"))


def test_st_knn_gives_exactly_k_rows_from_a_tie(session):
    pile = "(SELECT id, ST_Point(id DIV 99, 1) AS g FROM range(9))"
    rows = balance_joins(session.sql(f"SELECT p.id, q.id FROM {pile} p JOIN {pile} q ON ST_KNN(p.g, q.g, 2)")).collect()
    assert (len(set(rows)), Counter(left for left, _ in rows)) == (18, dict.fromkeys(range(9), 2))
