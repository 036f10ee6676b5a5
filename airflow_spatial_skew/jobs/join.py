"""Join two tables, commit the output, and record how balanced the join was."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyiceberg.table.snapshots import Snapshot

from airflow_spatial_skew.cluster.settings import TIME_ZONE, Jar
from airflow_spatial_skew.jobs import sink
from airflow_spatial_skew.jobs.context import Job, Prepared
from airflow_spatial_skew.join.spec import Described, JoinSpec, resolve
from airflow_spatial_skew.model.balance import measure_stages
from airflow_spatial_skew.model.join import JoinRequest
from airflow_spatial_skew.model.join_result import InputRecord, JoinResult, PlanRecord
from airflow_spatial_skew.model.tasks import StageRecord
from airflow_spatial_skew.tables.output import Output, drop_note, read_note
from airflow_spatial_skew.tables.scan import Scan

if TYPE_CHECKING:
    from airflow_spatial_skew.join.planner import HotKeys

REQUEST, RESULT = JoinRequest, JoinResult
SEDONA_JARS: frozenset[Jar] = frozenset({"iceberg", "sedona"})

log = logging.getLogger(__name__)


def prepare(request: JoinRequest, job: Job) -> Prepared[JoinResult]:
    left = Scan.pin(job.lake, request.left, request.left_snapshot, request.left_where)
    same = left.snapshot_id if request.right == request.left and not request.left_snapshot else None
    right = Scan.pin(job.lake, request.right, request.right_snapshot or same, request.right_where)
    request = request.model_copy(update={"left_snapshot": left.snapshot_id, "right_snapshot": right.snapshot_id})
    spec = resolve(request, *(Described(scan.name, scan.schema, scan.declared_crs) for scan in (left, right)))
    output = Output(
        job.lake,
        request.output,
        spec.output_schema,
        request.kind,
        job.run_id,
        job.origin,
        request.mode,
        request.overwrite_where,
        spec.crs,
    )
    output.check([left.table, right.table])
    jars = SEDONA_JARS if request.strategy == "sedona" else sink.jars_for(job, output, (left, right))
    return Prepared(request, _Run(job, request, spec, (left, right), output).run, jars)


@dataclass(frozen=True)
class _Run:
    job: Job
    request: JoinRequest
    spec: JoinSpec
    scans: tuple[Scan, Scan]
    output: Output

    def run(self) -> JoinResult:
        self.job.on_recorded.append(self._drop_note)
        if snapshot := self.output.committed(self.output.existing):
            return self._recovered(snapshot)
        log.info("Joining %s and %s.", self.request.left, self.request.right)
        return self._with_sedona() if self.request.strategy == "sedona" else self._with_tiles()

    def _with_tiles(self) -> JoinResult:
        job = self.job
        job.import_while_spark_starts("airflow_spatial_skew.join.engine")
        from airflow_spatial_skew.cluster.meter import Watch
        from airflow_spatial_skew.join.engine import Cluster, Join

        cluster = Cluster(job.context, lambda: job.spark, job.post, job.conf.get(TIME_ZONE, "UTC") == "UTC")
        sources = [job.source(scan) for scan in self.scans]
        with Watch(job.context) as watch:
            join = Join(cluster, self.spec, sources, self._approved_hot_keys())
            figures = [
                {
                    "reader": source.reader,
                    "rows": each.rows,
                    "shapes_checked": each.checked,
                    "invalid_shapes": each.invalid,
                }
                for source, each in zip(sources, join.samples, strict=True)
            ]
            result = self._planned(join.record, figures).model_copy(update={"warnings": join.warnings})
            if self.request.explain:
                return result
            measured: list[JoinResult] = []

            def measure() -> str:
                measured.append(self._measured(result, [join.meter.annotate(stage) for stage in watch.stages()]))
                return measured[0].model_dump_json()

            snapshot = sink.write(job, self.output, join.run, measure)
            _ = measured or measure()
        return self._committed(measured[0], snapshot)

    def _with_sedona(self) -> JoinResult:
        from airflow_spatial_skew.cluster.meter import Watch
        from airflow_spatial_skew.join.sedona import SedonaJoin

        job = self.job
        with Watch(job.context) as watch:
            file_bytes = sum(scan.total("files-size") for scan in self.scans if not scan.where)
            join = SedonaJoin(self.spec, [job.frame(scan) for scan in self.scans], file_bytes)
            result = self._planned(join.record, [{"rows": rows} for rows in join.rows])
            if self.request.explain:
                return result
            snapshot = sink.write_frame(job, self.output, join.frame())
            return self._committed(self._measured(result, watch.stages()), snapshot)

    def _approved_hot_keys(self) -> "HotKeys | None":
        return None

    def _planned(self, plan: PlanRecord, figures: Sequence[dict[str, object]]) -> JoinResult:
        left, right = (
            InputRecord.model_validate({"table": scan.name, "snapshot_id": scan.snapshot_id, **more})
            for scan, more in zip(self.scans, figures, strict=True)
        )
        options = self.request.model_dump(mode="json")
        return JoinResult(
            run_id=self.job.run_id, subject=self.output.name, options=options, left=left, right=right, plan=plan
        )

    def _measured(self, result: JoinResult, stages: list[StageRecord]) -> JoinResult:
        from airflow_spatial_skew.cluster.meter import cluster_shape

        cluster, tasks = cluster_shape(self.job.context), [task for stage in stages for task in stage.tasks]
        joined = sum(task.rows_in for stage in stages if stage.is_join for task in stage.tasks)
        figures = {
            "cluster": cluster,
            "spark_settings": self.job.recorded_settings,
            "stages": stages,
            "balance": measure_stages(stages, cluster.cores, self.job.seconds),
            "replication": joined / max(result.left.rows + result.right.rows, 1),
            "shuffle_bytes": sum(task.shuffle_bytes for task in tasks),
            "spill_bytes": sum(task.spill_bytes for task in tasks),
        }
        return result.model_copy(update=figures)

    def _committed(self, result: JoinResult, snapshot: Snapshot) -> JoinResult:
        commit = {"committed": True, "snapshot_id": str(snapshot.snapshot_id), "rows": sink.added_rows(snapshot)}
        return result.model_copy(update=commit)

    def _recovered(self, snapshot: Snapshot) -> JoinResult:
        log.info("An earlier attempt committed snapshot %s, so nothing is written.", snapshot.snapshot_id)
        assert self.output.existing is not None
        if note := read_note(self.output.existing, self.job.run_id):
            return self._committed(JoinResult.model_validate_json(note), snapshot)
        plan = PlanRecord(
            strategy=self.request.strategy, reason="an earlier attempt committed, and left no record", tasks=0
        )
        return self._committed(self._planned(plan, [{"snapshot_id": None}] * 2), snapshot)

    def _drop_note(self) -> None:
        if not self.request.explain:
            drop_note(self.job.lake.table(self.output.name), self.job.run_id)
