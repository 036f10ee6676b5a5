"""Our own join: sample, plan, run the strategy, settle, aggregate."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame

from airflow_spatial_skew.errors import SpatialSkewError
from airflow_spatial_skew.hot_keys.store import approved_keys
from airflow_spatial_skew.join import condition
from airflow_spatial_skew.join.aggregate import Aggregator
from airflow_spatial_skew.join.checks import check_output_size, check_samples
from airflow_spatial_skew.join.coarse_map import with_coarse_map
from airflow_spatial_skew.join.cost import Estimate
from airflow_spatial_skew.join.events import Events
from airflow_spatial_skew.join.piles import collapsed
from airflow_spatial_skew.join.planner import choose, decide, kind_of, task_count, warm_up
from airflow_spatial_skew.join.result import InputRecord
from airflow_spatial_skew.join.run import Engine
from airflow_spatial_skew.join.sample import MAX_SAMPLE_ROWS, SAMPLE_ROWS, Sample, draw_samples
from airflow_spatial_skew.join.settle import Unsettled
from airflow_spatial_skew.join.skipping import narrowed
from airflow_spatial_skew.join.spec import JoinSpec
from airflow_spatial_skew.join.strategies.base import Execution, HotKeys
from airflow_spatial_skew.receipt import Receipt
from airflow_spatial_skew.runtime import sink
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.column_types import as_typed, fields_of, stored_schema
from airflow_spatial_skew.spark.frames import spark_schema, to_frame
from airflow_spatial_skew.spark.meter import Meter, task_slots
from airflow_spatial_skew.spark.records import StageRecord
from airflow_spatial_skew.spark.shuffle import shuffle, task_number
from airflow_spatial_skew.tables.input import Input
from airflow_spatial_skew.tables.output import Output
from airflow_spatial_skew.tables.sources import FileSource, Source

T = TypeVar("T")
Deliver = Callable[[Iterator[pa.Table]], Iterable[T]]
"""What becomes of output rows, in the task that has them."""

SAMPLE_ROWS_PER_TASK = 1000
SMALL_OUTPUT_ROWS = 2_000_000

log = logging.getLogger(__name__)


class ArrowEngine(Engine):
    def __init__(self, job: Job, spec: JoinSpec, inputs: Sequence[Input]) -> None:
        spec = replace(spec, time_zone=job.time_zone) if spec.options.condition else spec
        super().__init__(job, spec, inputs)
        self.kind = kind_of(spec)
        context = job.context
        given = [each.source(job, side.read) for each, side in zip(inputs, spec.sides, strict=True)]
        slots, meter = task_slots(context), Meter.of(context)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(warm_up)
            sources = narrowed(context, spec, given, slots, meter)
            estimated, self.warnings = self._estimate(sources, slots, meter)
        self.examined = list(map(_record, given, sources, estimated.samples))
        if fewer := collapsed(spec, sources, estimated):
            spec, sources = fewer
            self.spec = spec
            estimated, _ = self._estimate(sources, slots, meter)
        self.filter_pairs: condition.FilterPairs = partial(condition.filter_in_spark, spec)
        slots = task_slots(context, task_count(spec.options, estimated, 1))
        check_output_size(context, spec, sources, estimated, slots)
        if choose(spec, estimated)[0] == "partitioned":
            estimated = with_coarse_map(context, spec, sources, estimated, slots, meter)
        samples = estimated.samples
        self.strategy, self.record, advice = decide(spec, estimated, slots, self._hot_keys())
        log.info("Strategy %s with %d tasks: %s.", self.record.strategy, self.record.tasks, self.record.reason)
        for side, sample in zip(spec.sides, samples, strict=True):
            sources[side.number] = sources[side.number].expecting(side.located_by[0], sample.longest)
        self.execution = Execution(context, job.transport, meter, slots, sources, samples, self.kind.task)
        self.warnings = [*self.warnings, *advice]

    def _estimate(self, sources: Sequence[Source], slots: int, meter: Meter) -> tuple[Estimate, list[str]]:
        """And the samples' warnings. A join of many tasks is sampled again, more finely."""
        spec, size = self.spec, SAMPLE_ROWS
        while True:
            samples = draw_samples(self.job.context, spec, sources, size, slots, meter)
            warnings, estimated = check_samples(spec, samples), self.kind.estimate(spec, samples)
            wanted = min(task_count(spec.options, estimated, slots) * SAMPLE_ROWS_PER_TASK, MAX_SAMPLE_ROWS)
            if wanted <= 2 * size or all(sample.rows <= size for sample in samples):
                return estimated, warnings
            size = wanted

    def _hot_keys(self) -> HotKeys | None:
        """Those given, or else the reviewed sets of the join's keys, on either side. The version is the first's."""
        if self.spec.options.hot_keys:
            return HotKeys(self.spec.options.hot_keys)
        lake = self.job.lake
        origins = (self.inputs[side.number].origin_of(key, lake) for side in self.spec.sides for key in side.keys)
        sets = [found for origin in origins if origin and (found := approved_keys(lake, *origin))]
        return HotKeys({key for _, keys in sets for key in keys}, sets[0][0]) if sets else None

    def annotate(self, stage: StageRecord) -> StageRecord:
        return self.execution.meter.annotate(stage)

    def write(self, output: Output, note: sink.Note) -> Receipt:
        rows = self.record.estimated_rows or 0
        if self.spec.options.how != "inner":
            rows += sum(each.rows for each in self.execution.samples)
        is_small = bool(self.spec.group_by) or rows < SMALL_OUTPUT_ROWS
        return sink.write(self.job, output, self._run, note, is_small)

    def count(self) -> int:
        return self._run(lambda tables: [sum(table.num_rows for table in tables)]).sum()

    def frame(self) -> DataFrame:
        """A column that passes through keeps its Spark type, which can say more than Arrow's."""
        spec = self.spec
        given = [{field["name"]: field for field in fields_of(each.frame(self.job))} for each in self.inputs]
        passing = {
            column.name: given[side][name]
            for column in spec.joined
            for side, name in enumerate(column.sources)
            if name and None in column.sources and (not spec.group_by or column.name in spec.group_by)
        }
        fields = [
            passing.get(each.name, each.jsonValue()) | {"name": each.name, "nullable": True}
            for each in spark_schema(spec.output_schema)
        ]
        return as_typed(
            to_frame(self.job.spark, self._run(iter), stored_schema(fields), self.job.keep_files_for), fields
        )

    @property
    def totalling_tasks(self) -> int:
        """A nearest join is mostly grouped by its left rows, and so has many groups."""
        groups = self.execution.samples[0].rows if self.spec.ranking else 0
        return max(-(-self.record.tasks // 4), min(groups // SMALL_OUTPUT_ROWS + 1, self.record.tasks))

    def _run(self, deliver: Deliver[T]) -> "RDD[T]":
        if not self.spec.group_by:
            return self._joined(deliver)
        aggregator = Aggregator(self.spec, self.execution.transport, self.totalling_tasks)
        partials = shuffle(self._joined(aggregator.partials), aggregator.slots)
        return partials.mapPartitions(lambda blocks: deliver(aggregator.totals(blocks)))

    def _joined(self, deliver: Deliver[T]) -> "RDD[T]":
        test, transport, events = self.spec.options.condition, self.execution.transport, Events(self.spec)
        simple, settler = condition.in_arrow(events) if test else None, self.kind.settler
        if simple is not None or not test:
            events = Events(self.spec, self._giant_columns())
        tables, defers = self.strategy.run(self.execution, events), settler.defers(events, self.strategy)
        # For a DataFrame, the rows themselves pass through the second shuffle, and not just their files' names.
        slots = -(-self.record.tasks // (1 if deliver is iter else self.kind.tasks_per_settling_task))

        def finish(found: Iterable[pa.Table]) -> Iterator[Any]:
            unsettled = []

            def output() -> Iterator[pa.Table]:
                tested = found if simple is None else (table.filter(simple) for table in found)
                for outcome in settler(events).outcomes(tested, transport, slots):
                    if isinstance(outcome, pa.Table):
                        yield outcome
                    else:
                        unsettled.append(outcome)

            for item in deliver(output()):
                yield (task_number() % slots, item) if defers else item
            if unsettled and not defers:
                raise SpatialSkewError("An input changed after it was sampled. Cache it, and join again.")
            yield from unsettled

        def settle(items: Iterable[T | Unsettled]) -> Iterator[T]:
            unsettled = []
            for item in items:
                if isinstance(item, Unsettled):
                    unsettled.append(item)
                else:
                    yield item
            yield from deliver(settler.settle(events, unsettled))

        if test and simple is None:
            widest = sum(each.longest + each.sizes.max(initial=0) for each in self.execution.samples)
            finished = condition.through_spark(self.job.spark, events, tables, self.filter_pairs, finish, widest)
        else:
            finished = tables.mapPartitions(finish)
        return shuffle(finished, slots).mapPartitions(settle) if defers else finished

    def _giant_columns(self) -> list[str]:
        if self.spec.group_by:
            return []
        return [
            side.alias(side.geometry.name)
            for side, tested in zip(self.spec.sides, self.spec.condition_columns, strict=True)
            if side.geometry
            and self.execution.samples[side.number].has_giants
            and side.geometry.name in set(side.carried) - {*tested, *side.keys}
        ]


def _record(given: Source, opened: Source, sample: Sample) -> InputRecord:
    stored, read = (each.stored_bytes if isinstance(each, FileSource) else None for each in (given, opened))
    return InputRecord(
        table=given.label,
        reader=given.reader,
        rows=sample.rows,
        stored_bytes=stored,
        opened_bytes=read,
        shapes_checked=sample.checked,
        invalid_shapes=sample.invalid,
    )


ENGINE = ArrowEngine
