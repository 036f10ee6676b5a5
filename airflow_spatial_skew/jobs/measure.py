"""Adding Spark's measurements to a join's record."""

from collections.abc import Sequence

from airflow_spatial_skew.cluster.meter import cluster_shape
from airflow_spatial_skew.jobs.context import Job
from airflow_spatial_skew.model.balance import measure_stages
from airflow_spatial_skew.model.join_result import JoinResult
from airflow_spatial_skew.model.tasks import StageRecord


def measured(job: Job, result: JoinResult, stages: Sequence[StageRecord]) -> JoinResult:
    cluster, tasks = cluster_shape(job.context), [task for stage in stages for task in stage.tasks]
    joined = sum(task.rows_in for stage in stages if stage.is_join for task in stage.tasks)
    figures = {
        "cluster": cluster,
        "spark_settings": job.recorded_settings,
        "stages": list(stages),
        "balance": measure_stages(stages, cluster.cores, job.seconds),
        "replication": joined / max(result.left.rows + result.right.rows, 1),
        "shuffle_bytes": sum(task.shuffle_bytes for task in tasks),
        "spill_bytes": sum(task.spill_bytes for task in tasks),
    }
    return result.model_copy(update=figures)
