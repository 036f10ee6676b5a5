"""One join of a plan, put to our engine."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from airflow_spatial_skew.join.engine import ArrowEngine
from airflow_spatial_skew.join.request import JoinOptions
from airflow_spatial_skew.join.spec import ALIASES, LEFT, JoinSpec, Ranking, resolve
from airflow_spatial_skew.query.conditions import Condition, Declined, SpatialTest
from airflow_spatial_skew.query.grouping import Grouping
from airflow_spatial_skew.query.request import TakeoverOptions
from airflow_spatial_skew.query.sides import Carried, QuerySide
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.catalyst import Plan, Value, all_of
from airflow_spatial_skew.spark.column_types import as_typed, fields_of, is_plain, stored_schema
from airflow_spatial_skew.spark.simple_sql import simple_sql
from airflow_spatial_skew.tables import sql
from airflow_spatial_skew.tables.small_files import FEW_FILES

HOWS = {"Inner": "inner", "Cross": "inner", "LeftOuter": "left", "RightOuter": "right", "FullOuter": "full"}
HOWS |= {"LeftSemi": "semi", "LeftAnti": "anti", "ExistenceJoin": "exists"}
_KEEPS_TIES = "spark.sedona.join.knn.includeTieBreakers"
_EXISTS, _DISTANCE = "row_exists", "pair_distance"
_RESERVED_NAMES = (*ALIASES, _EXISTS, _DISTANCE, "nan", "inf", "infinity")
"""The last three would be read as a distance."""
_NOWHERE = "ST_Point(-7.3e99, 7.3e99)"


class TakenJoin:
    """Creating one reads no row. It raises `Declined` if our rows could differ."""

    def __init__(
        self,
        job: Job,
        join: Plan,
        wanted: Collection[int],
        labels: Sequence[str],
        options: TakeoverOptions,
        grouping: Grouping | None = None,
    ) -> None:
        """`wanted` has the ids of the columns to give. With a `grouping`, it gives totals instead if it can."""
        if join.join_type not in HOWS:
            raise Declined("we have no join of its type")
        self.job, self.join, self.how, self.engines = job, join, HOWS[join.join_type], list[ArrowEngine]()
        condition, names = Condition(join), set(_RESERVED_NAMES)
        self.sides = [QuerySide(plan, label, names) for plan, label in zip(join.children, labels, strict=True)]
        self.test = test = condition.spatial_test()
        is_plain_left = self.how == "left" and not test.is_swapped and len(condition.terms) == 1
        if test.k and not (self.how == "inner" or is_plain_left):
            raise Declined("ST_KNN has no meaning in such a join")
        self.sides = self.sides[::-1] if test.is_swapped else self.sides
        self.options: dict[str, Any] = options.model_dump(include=set(TakeoverOptions.model_fields))
        self.options |= self._spatial_options(test, condition)
        others = [term for term in condition.terms if term is not test.term or (test.stretch and not test.k)]
        keys = {term: key for term in others if not test.k and (key := condition.key(term))}
        self.options["on"] = ["=".join(map(QuerySide.column, self.sides, key)) for key in keys.values()]
        self._split_tests([term for term in others if term not in keys])
        self.grouping = None if self.afterwards else grouping
        wanted = self.grouping.references if self.grouping else wanted
        needed = {*wanted, *(each for test in self.afterwards for each in test.references)}
        self.output = [each for each in join.output if each.id in needed and self._side(each)]
        self.carried = list(map(self._carry, self.output))
        columns = list(dict.fromkeys(name for each in self.carried for name in each.names))
        # A table with no column has no rows either.
        self.options["columns"] = columns or [self.sides[LEFT].column(Value.constant(None))]
        if self.grouping:
            self.options |= self._grouping_options(self.grouping)
        self.inputs = [side.input(job.spark) for side in self.sides]

    def _side(self, column: Value) -> QuerySide | None:
        return next((side for side in self.sides if column.id in side.ids), None)

    def _carry(self, column: Value) -> Carried:
        return self.sides[column.id not in self.sides[LEFT].ids].carry(column)

    def _spatial_options(self, test: SpatialTest, condition: Condition) -> dict[str, Any]:
        left, right = (_shape(side, shape, test) for side, shape in zip(self.sides, test.shapes, strict=True))
        options: dict[str, Any] = {"predicate": test.predicate, "left_geometry": left, "right_geometry": right}
        if test.k:
            return options | {"k": test.k, "distance_unit": "meters" if test.stretch else "crs"}
        if (limit := test.distance) is None:
            return options
        distance = limit.literal if limit.kind == "Literal" else None
        if distance is not None and test.stretch:
            distance = distance * test.stretch + 0.001
        elif distance is not None and test.comparison == "<":
            distance = math.nextafter(distance, -math.inf)
        if distance is None or not 0 <= distance < math.inf:
            side = self.sides[condition.side_of(limit) or LEFT]
            distance = side.column(limit)
            distance = side.derive("reach", f"`{distance}` * {test.stretch}d + 0.001d") if test.stretch else distance
        return options | {"distance": distance, "distance_unit": "meters" if test.stretch else "crs"}

    def _grouping_options(self, grouping: Grouping) -> dict[str, Any]:
        aggregates = []
        for at, total in enumerate(grouping.totals):
            column = self._carry(total.column).names[0] if total.column else _DISTANCE if total.is_of_distances else "*"
            aggregates.append(f"{total.function}({column}) AS _total{at}")
        return {
            "columns": [],
            "group_by": list(dict.fromkeys(self._carry(key).names[0] for key in grouping.keys)),
            "aggregates": aggregates,
            "distance_column": _DISTANCE if any(total.is_of_distances for total in grouping.totals) else None,
        }

    def _split_tests(self, tests: Sequence[Value]) -> None:
        """Tasks apply the simple ones. Spark applies the others: after an inner join, and inside any other."""
        # Beside ST_KNN, Sedona applies them after ranking.
        texts = {test: None if self.test.k else self._in_arrow(test) for test in tests}
        hard = [test for test in tests if texts[test] is None]
        self.afterwards, self.inside = (hard, []) if self.how == "inner" else ([], list(tests) if hard else [])
        columns = {each.id: each for test in self.inside for each in test.walk() if each.is_column}
        self.tested = {each: self._carry(each) for each in columns.values()}
        if self.inside:
            names = (f"`{name}`" for each in self.tested.values() for name in each.names)
            self.options["condition"] = f"tested_by_spark({', '.join(names)})"
        else:
            self.options["condition"] = " AND ".join(filter(None, texts.values())) or None

    def _in_arrow(self, test: Value) -> str | None:
        columns = list({each.id: each for each in test.walk() if each.is_column}.values())
        fields = [{"name": str(each.id), "type": each.type_json, "nullable": True, "metadata": {}} for each in columns]
        if not all(map(is_plain, fields)) or (text := simple_sql(test, lambda each: f"`{each.id}`")) is None:
            return None
        if sql.translate(text, sql.scope_of(to_arrow_schema(stored_schema(fields)))) is None:
            return None
        return simple_sql(test, lambda each: f"`{self._carry(each).names[0]}`")

    def spec(self, how: str) -> JoinSpec:
        spec = resolve(JoinOptions.build(how=how, **self.options), self.inputs, checks_crs=False)
        keeps_ties = str(self.job.setting(_KEEPS_TIES)).lower() == "true"
        ranking = Ranking(self.test.k, keeps_ties) if self.test.k else None
        left, right = (
            replace(side, geometry=replace(side.geometry, by_centroid=True, compared_in=""))
            if self.test.stretch and side.geometry
            else side
            for side in spec.sides
        )
        return replace(spec, sides=(left, right), comparison=self.test.comparison, ranking=ranking)

    def spec_of(self, columns: Sequence[Value], names: Sequence[str]) -> JoinSpec | None:
        """One whose output is these columns under these names, as a table holds them. None if that needs Spark."""
        if self.afterwards or self.how == "exists":
            return None
        carried, spec = list(map(self._carry, columns)), self.spec(self.how)
        fields = {field["name"]: field for each in self.inputs for field in fields_of(each.frame(self.job))}
        if not all(each.is_as_stored and is_plain(fields[each.names[0]]) for each in carried):
            return None
        joined = {column.name: column for column in spec.joined}
        chosen = [joined[each.names[0]]._replace(name=name) for each, name in zip(carried, names, strict=True)]
        return replace(spec, joined=chosen)

    def start(self, spec: JoinSpec) -> ArrowEngine:
        """Sample both sides, and plan."""
        engine = ArrowEngine(self.job, spec, self.inputs)
        if self.inside:
            engine.filter_pairs = lambda frame, exempt: self._filter_pairs(spec, frame, exempt)
        self.engines.append(engine)
        return engine

    def plan(self) -> Plan:
        """A step that gives the join's rows, under the ids of its columns."""
        if self.how != "exists":
            plan = self._restored(self.start(self.spec(self.how)).frame())
            return plan.where(all_of(self.afterwards)) if self.afterwards else plan
        found, missing = (
            self.start(self.spec(how)).frame().select("*", F.lit(how == "semi").alias(_EXISTS))
            for how in ("semi", "anti")
        )
        return self._restored(found.union(missing), self.join.output[-1])

    def totals(self, grouping: Grouping) -> Plan:
        """A step that gives the grouping's rows."""
        frame = self.start(self.spec(self.how)).frame()
        plan = Plan.analysed(frame.hint("rebalance") if self.engines[0].totalling_tasks > FEW_FILES else frame)
        columns, totals = {each.name: each for each in plan.output}, plan.output[-len(grouping.totals) :]
        keys = {key.id: self._carry(key).value(columns).in_place_of(key) for key in grouping.keys}
        found = {total.value: total.value.named("total").column for total in grouping.totals}
        rows = plan.select([*keys.values(), *map(Value.in_place_of, totals, found.values())])
        return rows.select(grouping.results).replacing(found)

    def _restored(self, frame: DataFrame, exists: Value | None = None) -> Plan:
        plan = Plan.analysed(frame)
        columns = {each.name: each for each in plan.output}
        values = [each.value(columns).in_place_of(old) for old, each in zip(self.output, self.carried, strict=True)]
        return plan.select([*values, *([plan.output[-1].in_place_of(exists)] if exists else [])])

    def _filter_pairs(self, spec: JoinSpec, frame: DataFrame, exempt: Column | None) -> DataFrame:
        """The query's own expressions test a copy of the columns, which has the query's types."""
        names = {name for each in self.tested.values() for name in each.names}
        given = [
            (side, field)
            for side, each in zip(spec.sides, self.inputs, strict=True)
            for field in fields_of(each.frame(self.job))
            if field["name"] in names
        ]
        own = frame.select("*", (F.lit(False) if exempt is None else exempt).alias("exempt"))
        copies = [F.col(side.alias(field["name"])) for side, field in given]
        fields = [
            *fields_of(own),
            *(field | {"name": f"tested {field['name']}", "nullable": True} for _, field in given),
        ]
        plan = Plan.analysed(as_typed(own.select("*", *copies).toDF(*(each["name"] for each in fields)), fields))
        *kept, is_exempt = plan.output[: len(own.columns)]
        columns = {each.name.removeprefix("tested "): each for each in plan.output[len(own.columns) :]}
        values = {old: each.value(columns) for old, each in self.tested.items()}
        test = all_of([each.with_columns({old.id: new for old, new in values.items()}) for each in self.inside])
        # IF keeps Spark from testing the rows that are no pairs, where the test might raise.
        return plan.where(Value.build("If", is_exempt, Value.constant(True), test)).select(kept).frame(self.job.spark)


def _shape(side: QuerySide, shape: Value, test: SpatialTest) -> str:
    """What the side's geometry option names."""
    if test.predicate == "equals":  # To Sedona, empty shapes equal each other.
        name = side.column(shape)
        return side.derive("shape", f"IF(ST_IsEmpty(`{name}`), {_NOWHERE}, `{name}`)")
    return ",".join(side.carry(shape).names)
