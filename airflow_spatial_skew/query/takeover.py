"""Finding the spatial joins in a DataFrame's optimised plan, and putting our engine's rows in their place.

Spark has by then resolved names, views and subqueries, pushed filters down, and dropped unused columns.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from pyspark.sql import DataFrame

from airflow_spatial_skew.join.engine import ArrowEngine
from airflow_spatial_skew.join.result import InputRecord, QueryJoin
from airflow_spatial_skew.query.conditions import Condition, Declined
from airflow_spatial_skew.query.grouping import Grouping
from airflow_spatial_skew.query.request import TakeoverOptions
from airflow_spatial_skew.query.sides import is_from_wkb
from airflow_spatial_skew.query.taken_join import HOWS, TakenJoin
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.catalyst import Plan, Value

_RUNTIME_FILTERS = ("DynamicPruningSubquery", "BloomFilterMightContain")
"""They only spare work, and hold a copy of the other side's plan. Spark adds them again where they still apply."""


@dataclass
class Takeover:
    job: Job
    options: TakeoverOptions
    _found: list[tuple[QueryJoin, TakenJoin | None]] = field(default_factory=list)

    def frame(self, query: DataFrame) -> DataFrame:
        """The same schema and rows. The sides of each join are sampled at once."""
        if query.isStreaming:
            return query
        rewritten = self._rewritten(Plan.optimised(query))
        if not self.engines:
            return query
        pairs = zip(rewritten.output, Plan.analysed(query).output, strict=True)
        return rewritten.select([new.in_place_of(old) for new, old in pairs]).frame(query.sparkSession)

    def whole(self, query: DataFrame) -> ArrowEngine | DataFrame:
        """An engine whose rows are the query's, if that only selects columns of one join. Otherwise `frame`."""
        plan = top = Plan.optimised(query)
        values = top.output
        if top.kind == "Project":
            plan, values = top.children[0], [each.definition for each in top.values]
        # A table holds a shape as the WKB that it is made from.
        stored = [each.children[0] if is_from_wkb(each) else each for each in values]
        if not (plan.kind == "Join" and Condition(plan).spatial_function and all(each.is_column for each in stored)):
            return self.frame(query)
        plan = self._below_rewritten(plan)
        join = self._take(plan, {each.id for each in stored})
        names = [each.name for each in Plan.analysed(query).output]
        if join and (spec := join.spec_of(stored, names)):
            return join.start(spec)
        rows = join.plan() if join else plan
        return rows.select([each.named(name) for each, name in zip(values, names, strict=True)]).frame(self.job.spark)

    @property
    def engines(self) -> list[ArrowEngine]:
        return [engine for _, join in self._found if join for engine in join.engines]

    @property
    def joins(self) -> list[QueryJoin]:
        return [_planned(record, join) if join else record for record, join in self._found]

    def _rewritten(self, plan: Plan, wanted: Collection[int] | None = None) -> Plan:
        """`wanted` has the columns that the step above reads, if it drops the others."""
        plan = self._below_rewritten(plan)
        if plan.kind != "Join" or not Condition(plan).spatial_function:
            return plan
        join = self._take(plan, [each.id for each in plan.output] if wanted is None else wanted)
        return join.plan() if join else plan

    def _below_rewritten(self, plan: Plan) -> Plan:
        if plan.subqueries:
            plan = plan.replacing({old: new for value in plan.values for old, new in self._subqueries(value)})
        if plan.kind == "Aggregate" and (grouping := Grouping.of(plan)):
            return self._grouped(plan, grouping)
        read = plan.references if plan.kind in ("Project", "Aggregate") else None
        children = [self._rewritten(child, read) for child in plan.children]
        return plan if children == plan.children else plan.with_children(children)

    def _grouped(self, step: Plan, grouping: Grouping) -> Plan:
        join = self._below_rewritten(grouping.join)
        taken = self._take(join, step.references, grouping)
        if taken and taken.grouping:
            return taken.totals(taken.grouping)
        return step.with_children([taken.plan() if taken else join])

    def _subqueries(self, value: Value) -> list[tuple[Value, Value]]:
        if value.kind in _RUNTIME_FILTERS:
            return [(value, Value.constant(True))]
        if query := value.subquery:
            return [(value, value.with_subquery(self._rewritten(query)))]
        return [change for child in value.children for change in self._subqueries(child)]

    def _take(self, join: Plan, wanted: Collection[int], grouping: Grouping | None = None) -> TakenJoin | None:
        left, right = labels = list(map(self._label, join.children))
        how, function = HOWS.get(join.join_type, join.join_type), Condition(join).spatial_function
        taken, reason = None, ""
        try:
            if self.job.executors_lack:
                raise Declined(f"the executors lack {self.job.executors_lack}, from requirements-executor.txt")
            taken = TakenJoin(self.job, join, wanted, labels, self.options, grouping)
        except Declined as declined:
            reason = str(declined)
        record = QueryJoin(
            description=f"{how} join of {left} and {right} on {taken.test.function if taken else function}",
            taken_over=taken is not None,
            reason=reason,
            left=InputRecord(table=left),
            right=InputRecord(table=right),
        )
        self._found.append((record, taken))
        return taken

    def _label(self, side: Plan) -> str:
        names = dict.fromkeys(name for step in side.walk() if (name := source_name(step, self.job.lake.spec.name)))
        return next(iter(names)) if len(names) == 1 else "a subquery"


def source_name(step: Plan, catalog: str) -> str | None:
    """Of the table or the path that this step reads."""
    if table := step.table:
        return table[1] if table[0] == catalog else ".".join(table)
    return step.path


def _planned(record: QueryJoin, join: TakenJoin) -> QueryJoin:
    first = join.engines[0]
    stages = [stage for engine in join.engines for stage in engine.execution.meter.join_stages]
    found = {"left": first.examined[0], "right": first.examined[1], "plan": first.record, "stage_ids": stages}
    reason = f"strategy {first.record.strategy}, since {first.record.reason}"
    return record.model_copy(update=found | {"reason": reason})
