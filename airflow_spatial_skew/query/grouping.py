"""A query's GROUP BY, if our tasks can compute it from the join below, so that no pair leaves them."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_spatial_skew.query.conditions import Condition
from airflow_spatial_skew.spark.catalyst import Plan, Value

_FUNCTIONS = {"Count": "count", "Sum": "sum", "Average": "mean", "Min": "min", "Max": "max"}
_GROUPED_TYPES = ("integer", "long", "string", "date")
_TAKES = dict.fromkeys(("count", "min", "max"), (*_GROUPED_TYPES, "double")) | {"sum": ("double",), "mean": ("double",)}
"""Sums of other types are left to Spark, whose settings say how they round and overflow."""


class Total(NamedTuple):
    value: Value
    """As the query has it."""
    function: str
    column: Value | None
    """None for a count of rows, and for a total of the pairs' distances."""

    @property
    def is_of_distances(self) -> bool:
        return self.column is None and self.function != "count"


class Grouping(NamedTuple):
    join: Plan
    keys: Sequence[Value]
    totals: Sequence[Total]
    results: Sequence[Value]
    """The step's output, in terms of the keys and the totals."""

    @classmethod
    def of(cls, step: Plan) -> "Grouping | None":
        join = step.children[0]
        if join.kind == "Project" and all(each.is_column for each in join.values):
            join = join.children[0]
        if join.kind != "Join" or not (condition := Condition(join)).spatial_function:
            return None
        keys, results = step.grouping
        ids = {each.id for side in join.children for each in side.output}
        asked = [part for result in results for part in result.walk() if part.kind == "AggregateExpression"]
        totals = [total for each in asked if (total := _total(each, condition))]
        are_plain = all(key.is_column and key.type in _GROUPED_TYPES for key in keys) and step.references <= ids
        return cls(join, keys, totals, results) if keys and are_plain and 0 < len(totals) == len(asked) else None

    @property
    def references(self) -> set[int]:
        return {each.id for each in (*self.keys, *(total.column for total in self.totals)) if each}


def _total(value: Value, condition: Condition) -> Total | None:
    call, *filters = value.children
    if filters or value.is_distinct or call.kind not in _FUNCTIONS or len(call.children) != 1:
        return None
    function, argument = _FUNCTIONS[call.kind], call.children[0]
    if argument.is_column:
        return Total(value, function, argument) if argument.type in _TAKES[function] else None
    counts_rows = function == "count" and argument.kind == "Literal" and argument.literal is not None
    # Our distance can differ from Sedona's in the last bit, as a sum does with the order of its rows.
    adds_distances = function in ("sum", "mean") and condition.is_own_distance(argument)
    return Total(value, function, None) if counts_rows or adds_distances else None
