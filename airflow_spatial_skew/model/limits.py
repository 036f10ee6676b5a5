"""The balance rule's limits, for requests that show a breach and never fail on one."""

from copy import copy
from typing import Any

from airflow_spatial_skew.model.balance import BalanceRule
from airflow_spatial_skew.model.base import Request


def field_of(request: type[Request], name: str) -> Any:
    """Another request's field, with its default, bounds and description."""
    return copy(request.model_fields[name])


class BalanceLimits(Request):
    max_ratio: float = field_of(BalanceRule, "max_ratio")
    min_excess_seconds: float = field_of(BalanceRule, "min_excess_seconds")

    @property
    def rule(self) -> BalanceRule:
        return BalanceRule(max_ratio=self.max_ratio, min_excess_seconds=self.min_excess_seconds)
