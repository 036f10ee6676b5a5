"""Spark's stages and tasks, reduced to what balance needs."""

from airflow_spatial_skew.model.base import Model


class TaskRecord(Model):
    """The one attempt that counts for a partition."""

    partition: int
    seconds: float
    """Run time, or the time elapsed if the task never finished."""
    finished: bool = True
    executor: str = ""
    rows_in: int = 0
    rows_out: int = 0
    bytes_in: int = 0
    shuffle_bytes: int = 0
    """Written for the next stage."""
    spill_bytes: int = 0
    vertices: int = 0
    candidates: int = 0
    setup_seconds: float = 0
    """Spent on loading our code into a new worker, which says nothing about the data."""

    @property
    def work_seconds(self) -> float:
        return max(self.seconds - self.setup_seconds, 0.001)


class StageRecord(Model):
    stage_id: int
    name: str
    is_join: bool = False
    finished: bool = True
    seconds: float
    tasks: list[TaskRecord]


class ClusterShape(Model):
    master: str = ""
    spark_version: str = ""
    application_id: str = ""
    executors: int = 0
    cores: int = 0
