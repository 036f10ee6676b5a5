"""The commit of a rewrite's step: the same rows, in other files."""

from collections.abc import Mapping, Sequence

from pyiceberg.expressions import AlwaysTrue
from pyiceberg.manifest import DataFile
from pyiceberg.table import Transaction
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update.snapshot import _OverwriteFiles
from pyiceberg.typedef import EMPTY_DICT

from airflow_spatial_skew.layout.files import Inventory, LiveFile
from airflow_spatial_skew.store.commit import table_of


def all_live(files: Sequence[LiveFile], now: Inventory) -> bool:
    sequences = {live.location: live.sequence for live in now.files}
    return all(sequences.get(live.location) == live.sequence for live in files)


def untouched(files: Sequence[LiveFile], then: Inventory, now: Inventory) -> bool:
    """Whether these files still give the rows that they gave."""
    same_deletes = all(now.deletes_of(live) == then.deletes_of(live) for live in files)
    return all_live(files, now) and same_deletes and not now.has_equality_deletes


def stage_swap(
    transaction: Transaction, removed: Sequence[LiveFile], added: Sequence[DataFile], stamp: dict[str, str]
) -> None:
    with _Replace(Operation.OVERWRITE, transaction, table_of(transaction).io, snapshot_properties=stamp) as swap:
        for live in removed:
            swap.delete_data_file(live.file)
        for file in added:
            swap.append_data_file(file)


class _Replace(_OverwriteFiles):
    """Iceberg's `replace`, which PyIceberg lacks. It tells incremental readers that no row has changed."""

    def _summary(self, snapshot_properties: Mapping[str, str] = EMPTY_DICT) -> Summary:
        return Summary(Operation.REPLACE, **super()._summary(dict(snapshot_properties)).additional_properties)

    def _build_delete_files_partition_predicate(self) -> None:
        # PyIceberg would look for the files with one filter term for each of thousands of partitions.
        for file in self._deleted_data_files:
            self.partition_filters[file.spec_id] = AlwaysTrue()
