"""The check that fails a DAG on a straggler."""

from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_spatial_skew.model.balance import CheckRequest
from airflow_spatial_skew.operators.base import TakesRequest, no_retry_on_bad_input


class AssertBalancedOperator(TakesRequest, BaseOperator):
    """Fails, without retries, if the run had a straggler. `run` is a join task's output, or a run id."""

    request_type = CheckRequest

    def execute(self, context: Context) -> Any:
        from airflow_spatial_skew.jobs.check import check

        with no_retry_on_bad_input():
            verdict = check(self.build_request(), self.open_lake())
        summary = verdict.model_dump(mode="json", exclude={"stages"})
        if verdict.fails:
            context["ti"].xcom_push("return_value", summary)
            raise AirflowFailException(verdict.message)
        (self.log.info if verdict.balanced else self.log.warning)("%s", verdict.message)
        return summary
