"""Join two tables, commit the output, and record how balanced the join was."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import pyarrow as pa

from airflow_spatial_skew.errors import BadInput, ExecutorsLack
from airflow_spatial_skew.join.incremental import plan_increment
from airflow_spatial_skew.join.request import JoinRequest, WriteOptions
from airflow_spatial_skew.join.result import ASKED_FOR, InputRecord, JoinResult, PlanRecord
from airflow_spatial_skew.join.settings_store import Tuned, apply_stored_settings
from airflow_spatial_skew.join.spec import JoinSpec, resolve
from airflow_spatial_skew.layout.record import layout_columns
from airflow_spatial_skew.receipt import Receipt
from airflow_spatial_skew.runtime.job import Job, Prepared
from airflow_spatial_skew.spark.settings import EXECUTORS_LACK, WITH_SEDONA
from airflow_spatial_skew.tables.iceberg_input import IcebergInput
from airflow_spatial_skew.tables.input import Input
from airflow_spatial_skew.tables.naming import SessionTable, named_input
from airflow_spatial_skew.tables.notes import drop_note, read_note
from airflow_spatial_skew.tables.output import Output

REQUEST, RESULT = JoinRequest, JoinResult
Named = Sequence[Input | SessionTable]

log = logging.getLogger(__name__)


def prepare(request: JoinRequest, job: Job) -> Prepared[JoinResult]:
    request, named = pin(request, job)
    tables = request.left, request.right
    tuned = Tuned(request) if EXECUTORS_LACK in job.conf else apply_stored_settings(request, tables, job)
    settled, reason = settle_strategy(tuned.request, job)

    @cache
    def checked() -> tuple[JoinSpec, Sequence[Input], Output, str | None]:
        spec, inputs = opened(settled, job, named)
        output = output_of(settled, job, spec.output_schema, spec.crs)
        note = None
        if settled.mode == "incremental":
            inputs, output, note = plan_increment(job, spec, inputs, output)
        output.check([each.table for each in inputs if isinstance(each, IcebergInput)])
        return spec, inputs, output, note

    def run() -> JoinResult:
        spec, inputs, output, note = checked()
        log.info("Joining %s and %s.", *tables)
        return tuned.noted(
            written_once(settled, job, output, lambda: _join(settled, job, spec, inputs, output, reason, note))
        )

    if any(isinstance(each, SessionTable) for each in named):
        return Prepared(tuned.request, run, WITH_SEDONA)
    jars = job.jars_for(named, checked()[2])
    return Prepared(tuned.request, run, WITH_SEDONA if settled.strategy == "sedona" else jars)


def pin(request: JoinRequest, job: Job) -> tuple[JoinRequest, Named]:
    left = named_input(job, request.left, request.left_snapshot, request.left_where)
    same = left.version if request.right == request.left and not request.left_snapshot else None
    right = named_input(job, request.right, request.right_snapshot or same, request.right_where)
    pins = {"left": left.name, "right": right.name, "left_snapshot": left.version, "right_snapshot": right.version}
    return request.model_copy(update=pins), (left, right)


def opened(request: JoinRequest, job: Job, named: Named) -> tuple[JoinSpec, Sequence[Input]]:
    inputs = [each.open(job) for each in named]
    hidden = [layout_columns(each.table) if isinstance(each, IcebergInput) else () for each in inputs]
    return resolve(request, inputs, hidden), inputs


def output_of(request: WriteOptions, job: Job, schema: pa.Schema, crs: Mapping[str, str]) -> Output:
    # An explanation replaces nothing, so it needs no mode.
    mode = "replace" if request.mode == "incremental" else request.mode or ("replace" if request.explain else None)
    asked = request.model_dump(include={"overwrite_where", "partition_by"})
    return job.output(request.output, schema, JoinRequest.kind, mode, crs=crs, **asked)


def written_once(request: WriteOptions, job: Job, output: Output, run: Callable[[], JoinResult]) -> JoinResult:
    """What `run` gives, unless an earlier attempt has committed the rows."""
    if not request.explain:
        job.on_recorded.append(lambda: drop_note(job.lake.table(output.name), job.run_id))
    receipt = output.committed(output.existing)
    return committed(_recovered(request, job, output), receipt) if receipt else run()


def rehearse(request: JoinRequest, job: Job) -> JoinResult:
    """The same run and measurement, but the rows are counted and dropped."""
    request, named = pin(request, job)
    return _join(request, job, *opened(request, job, named), output=None)


def settle_strategy(request: JoinRequest, job: Job) -> tuple[JoinRequest, str | None]:
    """The request as it will run, and the reason if that is not what the user gave."""
    if (lacking := job.conf.get(EXECUTORS_LACK)) and request.strategy != "sedona":
        remedy = f"The executors lack {lacking}. Install requirements-executor.txt on them"
        if request.strategy != "auto":
            raise BadInput(f"{remedy}, or use strategy='auto'.")
        try:
            sedona = JoinRequest.build(**request.model_dump() | {"strategy": "sedona"})
        except BadInput:
            raise BadInput(f"{remedy}: Sedona's own join cannot give this join's rows.") from None
        return sedona, f"the executors lack {lacking}"
    return request, None


def _join(
    request: JoinRequest,
    job: Job,
    spec: JoinSpec,
    inputs: Sequence[Input],
    output: Output | None,
    reason: str | None = None,
    increment_note: str | None = None,
) -> JoinResult:
    from airflow_spatial_skew.join.run import engine_type
    from airflow_spatial_skew.spark.meter import Watch

    kind = engine_type(job, spec)
    if kind.needs_python and job.executors_lack:
        raise ExecutorsLack(job.executors_lack)
    with Watch(job.context) as watch:
        engine = kind(job, spec, inputs)
        if reason:
            reason += f"; {engine.record.reason}".replace(f"; {ASKED_FOR}", "")
            engine.record = engine.record.model_copy(update={"reason": reason})
        noted = {"increment_note": increment_note}
        if request.explain:
            return engine.planned(request.output).model_copy(update=noted)
        result = cache(lambda: engine.measured(request.output, watch).model_copy(update=noted))
        if output is None:
            rows = engine.count()
            return result().model_copy(update={"rows": rows})
        receipt = engine.write(output, lambda: result().model_dump_json())
        return committed(result(), receipt)


def _recovered(request: WriteOptions, job: Job, output: Output) -> JoinResult:
    log.info("An earlier attempt committed the rows, so nothing is written.")
    if output.existing is not None and (note := read_note(output.existing, job.run_id)):
        return JoinResult.model_validate_json(note)
    options = request.model_dump(mode="json")
    return JoinResult(
        run_id=job.run_id,
        subject=request.output,
        options=options,
        left=InputRecord(table=options.get("left", "")),
        right=InputRecord(table=options.get("right", "")),
        plan=PlanRecord(strategy=options["strategy"], reason="an earlier attempt committed it", tasks=0),
    )


def committed(result: JoinResult, receipt: Receipt) -> JoinResult:
    commit = {"committed": True, "snapshot_id": receipt.snapshot_id, "rows": receipt.rows, "receipt": receipt}
    return result.model_copy(update=commit)
