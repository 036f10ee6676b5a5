"""Spark's logical plans and expressions, as small Python objects. Tested on Spark 3.5 and 4.1."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pyspark.sql import DataFrame, SparkSession

from airflow_spatial_skew.spark.internals import frame_of_plan, items, java_class, java_frame, java_session

_EXPRESSIONS, _PLANS = "org.apache.spark.sql.catalyst.expressions.", "org.apache.spark.sql.catalyst.plans.logical."
_WRITES = (f"{_PLANS}Command", f"{_PLANS}ParsedStatement", f"{_PLANS}InsertIntoDir")


class _Node:
    def __init__(self, java: Any) -> None:
        self.java = java

    @cached_property
    def kind(self) -> str:
        """The name of its class."""
        return str(self.java.nodeName())

    @cached_property
    def children(self) -> list[Self]:
        return [type(self)(child) for child in items(self.java.children())]

    @cached_property
    def references(self) -> frozenset[int]:
        """The ids of the columns that it reads."""
        return frozenset(each.id for each in _values(self.java.references().toSeq()))

    @property
    def is_deterministic(self) -> bool:
        return bool(self.java.deterministic())

    def with_children(self, children: Sequence[Self]) -> Self:
        return type(self)(self.java.withNewChildren(scala_seq(children)))

    def walk(self) -> Iterator[Self]:
        yield self
        for child in self.children:
            yield from child.walk()


class Value(_Node):
    """An expression."""

    @classmethod
    def build(cls, kind: str, *children: "Value") -> "Value":
        return cls(java_class(_EXPRESSIONS + kind)(*(child.java for child in children)))

    @classmethod
    def constant(cls, value: bool | None) -> "Value":
        boolean = java_class("org.apache.spark.sql.types.DataTypes").BooleanType
        return cls(java_class(f"{_EXPRESSIONS}Literal")(value, boolean))

    @property
    def is_column(self) -> bool:
        return self.kind == "AttributeReference"

    @cached_property
    def id(self) -> int:
        """Of a column or an alias. Two columns can have one name."""
        return int(self.java.exprId().id())

    @cached_property
    def name(self) -> str:
        return str(self.java.name())

    @cached_property
    def type(self) -> str:
        """Such as long, string or decimal(10,2). Sedona's is geometry, and Spark's own has its SRID in brackets."""
        return str(self.java.dataType().typeName())

    @property
    def type_json(self) -> Any:
        return json.loads(self.java.dataType().json())

    @property
    def literal(self) -> Any:
        """In Spark's own form: dates are days, and times are microseconds."""
        return plain(self.java.value())

    @property
    def column(self) -> "Value":
        """How later steps refer to an alias."""
        return Value(self.java.toAttribute())

    @property
    def definition(self) -> "Value":
        return self.children[0] if self.kind == "Alias" else self

    @property
    def terms(self) -> list["Value"]:
        """The tests that AND joins."""
        return [term for child in self.children for term in child.terms] if self.kind == "And" else [self]

    @property
    def listed(self) -> list[Any]:
        """The constants of a long IN."""
        return list(map(plain, items(self.java.hset().toVector())))

    @property
    def is_distinct(self) -> bool:
        """Of an aggregate."""
        return bool(self.java.isDistinct())

    def means(self, other: "Value") -> bool:
        """Whether the two always have the same value."""
        return bool(self.java.semanticEquals(other.java))

    def named(self, name: str) -> "Value":
        fresh, nothing = java_class(f"{_EXPRESSIONS}NamedExpression").newExprId(), scala_seq([])
        none = java_class("scala.Option").empty()
        return Value(java_class(f"{_EXPRESSIONS}Alias")(self.java, name, fresh, nothing, none, nothing))

    def in_place_of(self, column: "Value") -> "Value":
        """Under the column's name, id and metadata, so that the steps which read that column read this."""
        old, is_nullable = column.java, column.java.nullable()
        value = self
        if self.java.nullable() != is_nullable:
            value = Value.build("KnownNullable" if is_nullable else "KnownNotNull", self)
        metadata = java_class("scala.Option").apply(old.metadata())
        alias = java_class(f"{_EXPRESSIONS}Alias")
        return Value(alias(value.java, old.name(), old.exprId(), old.qualifier(), metadata, scala_seq([])))

    def with_columns(self, values: Mapping[int, "Value"]) -> "Value":
        """With these values in place of the columns that it reads, by id."""
        if self.is_column:
            return values[self.id]
        return self.with_children([each.with_columns(values) for each in self.children]) if self.children else self

    @property
    def subquery(self) -> "Plan | None":
        return Plan(self.java.plan()) if self.kind in ("ScalarSubquery", "ListQuery", "Exists") else None

    def with_subquery(self, plan: "Plan") -> "Value":
        return Value(self.java.withNewPlan(plan.java))


def all_of(tests: Sequence[Value]) -> Value:
    return Value.build("And", tests[0], all_of(tests[1:])) if len(tests) > 1 else tests[0]


class Plan(_Node):
    """A step of a logical plan."""

    @classmethod
    def analysed(cls, frame: DataFrame) -> "Plan":
        return cls(java_frame(frame).queryExecution().analyzed())

    @classmethod
    def optimised(cls, frame: DataFrame) -> "Plan":
        return cls(java_frame(frame).queryExecution().optimizedPlan())

    def frame(self, spark: SparkSession) -> DataFrame:
        return frame_of_plan(spark, self.java)

    @cached_property
    def output(self) -> list[Value]:
        return _values(self.java.output())

    @cached_property
    def values(self) -> list[Value]:
        """A projection's columns, or the condition of a filter or a join."""
        return _values(self.java.expressions())

    @property
    def grouping(self) -> tuple[list[Value], list[Value]]:
        """An aggregation's keys, and its output."""
        return _values(self.java.groupingExpressions()), _values(self.java.aggregateExpressions())

    @property
    def subqueries(self) -> list["Plan"]:
        return [Plan(each) for each in items(self.java.subqueries())]

    @property
    def join_type(self) -> str:
        return str(self.java.joinType().productPrefix())

    @property
    def estimated_bytes(self) -> int:
        """Enormous where Spark knows nothing."""
        return int(str(self.java.stats().sizeInBytes()))

    def select(self, values: Sequence[Value]) -> "Plan":
        return Plan(java_class(f"{_PLANS}Project")(scala_seq(values), self.java))

    def where(self, test: Value) -> "Plan":
        return Plan(java_class(f"{_PLANS}Filter")(test.java, self.java))

    def replacing(self, changes: Mapping[Value, Value]) -> "Plan":
        """In this step alone."""
        return Plan(self.java.transformExpressionsUp(_scala_map(changes))) if changes else self

    def leaves(self) -> Iterator["Plan"]:
        """Those of its subqueries too."""
        for step in self.walk():
            yield from () if step.children else [step]
            yield from (leaf for subquery in step.subqueries for leaf in subquery.leaves())

    @property
    def relation(self) -> Any:
        """The `DataSourceV2Relation` of a step that reads a catalog's table, or None."""
        kinds = {"DataSourceV2Relation": lambda: self.java, "DataSourceV2ScanRelation": lambda: self.java.relation()}
        found = kinds[self.kind]() if self.kind in kinds else None
        return found if found and found.catalog().isDefined() and found.identifier().isDefined() else None

    @property
    def table(self) -> tuple[str, str] | None:
        """The catalog and the name of the table that this step reads."""
        if not (relation := self.relation):
            return None
        name = relation.identifier().get()
        return relation.catalog().get().name(), ".".join([*name.namespace(), name.name()])

    @property
    def iceberg_scan(self) -> Any:
        """Iceberg's own `Scan`, if this step is one."""
        scan = self.java.scan() if self.kind == "DataSourceV2ScanRelation" else None
        return scan if scan and scan.getClass().getName().startswith("org.apache.iceberg.") else None

    @property
    def files(self) -> Any:
        """The `HadoopFsRelation`, if this step reads files in one of Spark's formats."""
        relation = self.java.relation() if self.kind == "LogicalRelation" else None
        return relation if relation and relation.getClass().getSimpleName() == "HadoopFsRelation" else None

    @property
    def path(self) -> str | None:
        """The first that this step reads files from, or the name of their table."""
        if not (files := self.files):
            return None
        table = self.java.catalogTable()
        return str(
            table.get().qualifiedName() if table.isDefined() else files.location().rootPaths().take(1).mkString()
        )


def is_query(spark: SparkSession, text: str) -> bool:
    """Whether it changes nothing. Raises if Spark cannot parse it, or it does not begin as a query."""
    parser = java_session(spark).sessionState().sqlParser()
    steps, writes = list(Plan(parser.parsePlan(text)).walk()), [java_class(name)._java_lang_class for name in _WRITES]
    if any(write.isInstance(step.java) for step in steps for write in writes):
        return False
    parser.parseQuery(text)
    return True


def plain(value: Any) -> Any:
    """One of Spark's internal values, with text as text."""
    return value if value is None or isinstance(value, int | float | bytes | bytearray) else value.toString()


def _values(sequence: Any) -> list[Value]:
    return [Value(each) for each in items(sequence)]


def scala_seq(nodes: Sequence[_Node]) -> Any:
    return java_class("org.apache.spark.api.python.PythonUtils").toSeq([node.java for node in nodes])


def _scala_map(changes: Mapping[Value, Value]) -> Any:
    """Scala takes a map wherever it wants a partial function."""
    pairs = {old.java: new.java for old, new in changes.items()}
    return java_class("org.apache.spark.api.python.PythonUtils").toScalaMap(pairs)
