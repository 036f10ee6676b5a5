"""Tuning a join: what is asked, what was measured, and the settings that later joins take over."""

import json
from datetime import datetime
from hashlib import sha256
from statistics import median
from typing import Any, Literal

from pydantic import Field

from airflow_spatial_skew.model.balance import BalanceRule, Limits
from airflow_spatial_skew.model.base import Model, Request, Result
from airflow_spatial_skew.model.join import JoinOptions, JoinRequest
from airflow_spatial_skew.model.join_result import InputRecord, JoinResult
from airflow_spatial_skew.model.tasks import ClusterShape

RUNS = 3
NOISE = 0.2
TUNABLE = ("strategy", "grid", "partitions", "salt_buckets")
_MEANING = {"left", "right", "on", "how", "distance", "distance_unit", "left_geometry", "right_geometry", "group_by"}

Settings = dict[str, int | str]
"""Join options by name, and Spark settings, whose names have dots."""
Outcome = Literal["baseline", "kept", "noise", "slower", "failed", "out of time", "skipped", "recommended"]


class TuneRequest(Limits, JoinOptions):
    kind = "tune"

    left: str = Field(description="The left table, as namespace.name.")
    right: str = Field(description="The right table.")
    left_snapshot: str | None = Field(None, description="The left snapshot to measure on. Default: the current one.")
    right_snapshot: str | None = Field(None, description="The same for the right table.")
    budget_seconds: float = Field(
        3600, gt=0, le=7 * 86400, description="Time for all runs together. A run that outlasts it is cancelled."
    )
    export: str | None = Field(None, description="Also write the settings and their reasons to this TOML file.")

    @property
    def join(self) -> JoinRequest:
        """The join to measure. Its output is a label, and never a table."""
        options = self.model_dump(include=set(JoinRequest.model_fields))
        return JoinRequest.build(**options, output="(no output)", mode="append")


class SettingsRequest(Request):
    left: str = Field(description="The left table.")
    right: str = Field(description="The right table.")
    forget: bool = Field(False, description="Stop later joins of these tables from using stored settings.")


class Trial(Model):
    """The runs of one setting."""

    seconds: list[float]
    ratio: float | None
    """The median of the join stage's ratios."""
    straggles: bool
    tasks: int
    rows: int

    @property
    def median(self) -> float:
        return median(self.seconds)

    def __str__(self) -> str:
        each = ", ".join(f"{seconds:.2f}" for seconds in self.seconds)
        ratio = "" if self.ratio is None else f", slowest task {self.ratio:.1f}x the typical"
        return f"median {self.median:.2f} s ({each}){ratio}"


class Step(Model):
    remedy: str
    change: Settings = {}
    outcome: Outcome
    reason: str
    trial: Trial | None = None


class Tuning(Model):
    """What is stored: the settings, why, and on what they were measured."""

    run_id: str
    measured_at: datetime
    steps: list[Step]
    options: dict[str, Any]
    """The whole join, as it ran with the settings."""
    inputs: tuple[InputRecord, InputRecord]
    cluster: ClusterShape
    resources: dict[str, str] = {}

    @property
    def settings(self) -> Settings:
        return {name: value for step in self.steps if step.outcome == "kept" for name, value in step.change.items()}


class TuneResult(Result):
    steps: list[Step]
    conclusion: str
    tuning: Tuning | None = None
    """None if too little was measured to store anything."""
    before: JoinResult | None = None
    after: JoinResult | None = None
    """The median runs of the baseline, and of the last remedy that was kept."""

    def summary(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "settings": self.tuning.settings if self.tuning else {},
            "stored": self.tuning is not None,
            "outcomes": {step.remedy: step.outcome for step in self.steps},
            "conclusion": self.conclusion,
            "seconds": self.seconds,
        }


def rule_of(limits: Limits) -> BalanceRule:
    return BalanceRule(**limits.model_dump(include=set(Limits.model_fields)))


def join_key(request: JoinRequest) -> str:
    """Equal for joins that can share settings. Filters are left out, since they change from day to day."""
    meaning = request.model_dump(include=_MEANING)
    meaning |= {"predicate": request.spatial_predicate, "sedona": request.strategy == "sedona"}
    return sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]


def split_settings(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Join options, and Spark settings."""
    conf = {name: str(value) for name, value in settings.items() if "." in name}
    return {name: value for name, value in settings.items() if name not in conf}, conf


def spell(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def resources(conf: dict[str, str]) -> dict[str, str]:
    """The settings that shape a cluster, beyond its counts of executors and cores."""
    return {name: value for name, value in conf.items() if name in ("spark.executor.memory", "spark.executor.cores")}
