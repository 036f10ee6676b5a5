"""A table's metadata through a user's own Spark session, which needs no second description of the catalog."""

from io import BytesIO
from typing import Any, NoReturn

from py4j.protocol import Py4JError
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO, InputFile, InputStream
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadataUtil
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from airflow_spatial_skew.model.errors import BadInput
from airflow_spatial_skew.tables.scan import Scan


def pin_in_session(spark: SparkSession, name: str) -> tuple[str, Scan]:
    """The catalog of a table that is named as in `spark.table`, and a scan that can list its files."""
    _ = spark.table(name).schema  # Spark's own error names what is missing.
    jvm: Any = spark._jvm
    try:
        tools = jvm.org.apache.iceberg.spark.Spark3Util
        loaded = tools.loadIcebergTable(spark._jsparkSession, name)
        text = jvm.org.apache.iceberg.TableMetadataParser.toJson(loaded.operations().current())
    except (PySparkException, Py4JError, TypeError) as error:
        raise BadInput(f"{name} is not an Iceberg table. Name one, as catalog.namespace.table.") from error
    found = tools.catalogAndIdentifier(spark._jsparkSession, name)
    parts = (*found.identifier().namespace(), found.identifier().name())
    table = Table(parts, TableMetadataUtil.parse_raw(text), "", _SessionIO(loaded.io()), NoopCatalog("session"))
    return found.catalog().name(), Scan(".".join(parts), table, table.current_snapshot())


class _SessionIO(FileIO):
    def __init__(self, io: Any) -> None:
        super().__init__()
        self._io = io

    def new_input(self, location: str) -> InputFile:
        return _SessionFile(location, self._io.newInputFile(location))

    def new_output(self, location: Any) -> NoReturn:
        raise PermissionError(f"{location} is read-only here.")

    delete = new_output


class _SessionFile(InputFile):
    def __init__(self, location: str, file: Any) -> None:
        super().__init__(location)
        self._file = file

    def __len__(self) -> int:
        return int(self._file.getLength())

    def exists(self) -> bool:
        return bool(self._file.exists())

    def open(self, seekable: bool = True) -> InputStream:
        stream = self._file.newStream()
        try:
            return BytesIO(stream.readAllBytes())
        finally:
            stream.close()
