"""Stored settings, applied to a later join."""

from collections.abc import Iterator
from dataclasses import dataclass

from airflow_spatial_skew.jobs.context import Job
from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.model.join import JoinRequest
from airflow_spatial_skew.model.join_result import JoinResult
from airflow_spatial_skew.model.tuning import NOISE, TUNABLE, Settings, Tuning, resources, spell, split_settings
from airflow_spatial_skew.store.tunings import Tunings


@dataclass(frozen=True)
class Tuned:
    request: JoinRequest
    tuning: Tuning | None = None
    used: Settings | None = None

    def note(self, run: JoinResult) -> str | None:
        """One line for the record of a run, once its inputs and cluster are known."""
        if self.tuning is None or not self.tuning.settings:
            return None
        source = f"tuning run {self.tuning.run_id} of {self.tuning.measured_at:%Y-%m-%d}"
        if not self.used:
            return f"Stored settings not used, since this join's own options differ: {spell(self.tuning.settings)}."
        if changes := list(_changes(self.tuning, run)):
            return f"Settings inherited from {source}: {spell(self.used)}. Since then, {'; '.join(changes)}."
        return f"Settings measured on this data and cluster by {source}: {spell(self.used)}."


def apply_stored_settings(request: JoinRequest, job: Job) -> Tuned:
    """Fill in what the user left unset, in the request and in `job.conf`. It needs no Spark.

    Applying twice changes nothing, since an operator prepares a join on the worker and again on the driver.
    """
    tuning = Tunings(job.lake).of_join(request)
    if tuning is None:
        return Tuned(request)
    options, conf = split_settings(tuning.settings)
    given = request.model_dump(exclude_unset=True, exclude_none=True)
    try:
        request = JoinRequest.build(**options | given)
    except BadInput:  # A stored setting must never make a valid join fail.
        return Tuned(request, tuning)
    job.conf = conf | dict(job.conf)
    in_effect = request.model_dump() | job.conf
    return Tuned(request, tuning, {name: value for name, value in tuning.settings.items() if in_effect[name] == value})


def _changes(tuning: Tuning, run: JoinResult) -> Iterator[str]:
    for then, now in zip(tuning.inputs, (run.left, run.right), strict=True):
        if abs(now.rows - then.rows) >= max(NOISE * then.rows, 1):
            yield f"{now.table} went from {then.rows:,} to {now.rows:,} rows, so tune again"
        elif now.snapshot_id != then.snapshot_id:
            yield f"{now.table} has another snapshot, of about the same size"
    for name in (*TUNABLE, "left_where", "right_where", "condition"):
        if run.options[name] != tuning.options[name]:
            yield f"{name} changed"
    before, after = tuning.cluster, run.cluster
    if not after.cores:  # Only planned.
        return
    if (before.cores, before.executors) != (after.cores, after.executors):
        yield (
            f"the cluster's cores went from {before.cores} to {after.cores} "
            f"and its executors from {before.executors} to {after.executors}, so tune again"
        )
    if before.spark_version != after.spark_version:
        yield f"Spark went from {before.spark_version} to {after.spark_version}"
    if tuning.resources != resources(run.spark_settings):
        yield "the executors' size changed"
