"""The one way in which we commit to an Iceberg table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyiceberg.exceptions import CommitFailedException, TableAlreadyExistsError
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC, PartitionSpec
from pyiceberg.table import CreateTableTransaction, Table, Transaction
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from airflow_spatial_skew.store.catalog import Lake

PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class NewTable:
    """The table to create in the same commit, if there is none."""

    schema: Any
    """Arrow's or Iceberg's."""
    properties: Mapping[str, str] = field(default_factory=dict)
    spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC


def begin(lake: Lake, name: str, new: NewTable | None = None) -> Transaction:
    """A transaction on the table as it is now."""
    if new is None:
        return lake.table(name).transaction()
    if (table := lake.find(name)) is not None:
        return table.transaction()
    lake.ensure_namespace_of(name)
    return lake.catalog.create_table_transaction(
        name, new.schema, partition_spec=new.spec, properties=dict(new.properties)
    )


def table_of(transaction: Transaction) -> Table:
    """The table as it was when the transaction began."""
    return transaction._table


def commit(lake: Lake, name: str, stage: Callable[[Transaction], None], new: NewTable | None = None) -> Table:
    """Reload, let `stage` check the table and stage its change, commit, and repeat if another writer came first.

    `stage` refuses by raising, and declines by staging nothing. It must recognise its own earlier commit, since a
    catalog's answer can be lost.
    """

    def attempt() -> Table:
        transaction = begin(lake, name, new)
        stage(transaction)
        if not isinstance(transaction, CreateTableTransaction):
            # PyIceberg's own retry would stage the change again without our check. This copy is never stored.
            table = table_of(transaction)
            properties = table.metadata.properties | {"commit.retry.num-retries": "0"}
            table.metadata = table.metadata.model_copy(update={"properties": properties})
        transaction.commit_transaction()
        return lake.table(name)

    return Retrying(
        retry=retry_if_exception_type((CommitFailedException, TableAlreadyExistsError)),
        wait=wait_random_exponential(multiplier=0.1, max=5),
        stop=stop_after_delay(PATIENCE_SECONDS),
        reraise=True,
    )(attempt)
