"""The sensor that all our alerts derive from."""

import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue, conf
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from airflow_spatial_skew.operators.base import TakesRequest, no_retry_on_bad_input, run_identity
from airflow_spatial_skew.triggers.alert import AlertTrigger, Watch, look

Notifier = Callable[[Any], None]


class AlertSensor(TakesRequest, BaseSensorOperator):
    """Succeeds, and calls `notifiers`, once for each change. With no news by `timeout`, it is skipped.

    `timeout=0` looks once. Notifiers find the alert in their context, as in `{{ alert.message }}`.
    A subclass sets `request_type` and `check`.
    """

    check: ClassVar[str]
    """`module:function`. Given the request and a Lake, it returns the current Alert or None, and starts no Spark."""
    watched: ClassVar[Sequence[str]] = ("table",)
    """The request's fields that say what is watched. Each task remembers its announcements under their values."""

    def __init__(
        self, *, notifiers: Notifier | Sequence[Notifier] = (), deferrable: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.notifiers = [notifiers] if callable(notifiers) else list(notifiers or ())
        self.deferrable = conf.getboolean("operators", "default_deferrable") if deferrable is None else deferrable

    def execute(self, context: Context) -> Any:
        if self.deferrable:
            return self.execute_complete(context, {"until": time.time() + self.timeout})
        try:
            return super().execute(context)
        except AirflowSensorTimeout:
            raise AirflowSkipException("There is nothing new to report.") from None

    def execute_complete(self, context: Context, event: dict[str, float]) -> Any:
        if fired := self.poke(context):
            return fired.xcom_value
        if time.time() >= event["until"]:
            raise AirflowSkipException("There is nothing new to report.")
        trigger = AlertTrigger(self._watch(context), self.poke_interval, event["until"])
        return self.defer(trigger=trigger, method_name="execute_complete")

    def poke(self, context: Context) -> PokeReturnValue:
        with no_retry_on_bad_input():
            alert, announcements = look(self._watch(context))
        if alert is None:
            return PokeReturnValue(False)
        shown = alert.model_dump(mode="json")
        with announcements.claim(alert) as is_ours:
            if is_ours:
                self.log.warning("%s", alert.message)
                for notifier in self.notifiers:
                    notifier({**context, "alert": shown})
        return PokeReturnValue(is_ours, shown)

    def _watch(self, context: Context) -> Watch:
        request = self.build_request().model_dump(mode="json")
        return Watch(
            name="/".join([self.dag_id, self.task_id, *(str(request[name] or "") for name in self.watched)]),
            run_id=run_identity(context)[0],
            check=self.check,
            request_type=f"{self.request_type.__module__}:{self.request_type.__name__}",
            request=request,
            iceberg_conn_id=self.iceberg_conn_id,
            state_namespace=self.state_namespace,
        )
