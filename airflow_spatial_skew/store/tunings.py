"""The settings table: for each join, the latest row is the one in force."""

import json

import pyarrow as pa

from airflow_spatial_skew.model.join import JoinRequest
from airflow_spatial_skew.model.tuning import Tuning, join_key
from airflow_spatial_skew.store.catalog import Lake
from airflow_spatial_skew.store.state import Row, StateTable

_COLUMNS = [(name, pa.string()) for name in ("join_key", "left_table", "right_table", "run_id", "settings", "tuning")]


class Tunings:
    def __init__(self, lake: Lake) -> None:
        self.table = StateTable(lake, "settings", _COLUMNS)

    def save(self, request: JoinRequest, tuning: Tuning) -> None:
        row = {"join_key": join_key(request), "left_table": request.left, "right_table": request.right}
        found = {"run_id": tuning.run_id, "settings": json.dumps(tuning.settings), "tuning": tuning.model_dump_json()}
        self.table.append([row | found])

    def of_join(self, request: JoinRequest) -> Tuning | None:
        return next(iter(_in_force(self.table.read(join_key=join_key(request))).values()), None)

    def of_tables(self, left: str, right: str) -> list[Tuning]:
        return list(_in_force(self.table.read(left_table=left, right_table=right)).values())

    def forget(self, left: str, right: str) -> None:
        tables = {"left_table": left, "right_table": right}
        self.table.append_checked(lambda rows: [tables | {"join_key": key} for key in _in_force(rows)], **tables)


def _in_force(rows: list[Row]) -> dict[str, Tuning]:
    latest = {row["join_key"]: row["tuning"] for row in rows}
    return {key: Tuning.model_validate_json(text) for key, text in latest.items() if text}
