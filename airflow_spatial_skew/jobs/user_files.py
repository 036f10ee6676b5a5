"""Users' files as streams of Arrow tables."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError

from airflow_spatial_skew.geometry.column import candidates, coordinate_pairs
from airflow_spatial_skew.model.errors import BadInput, choices
from airflow_spatial_skew.model.load import LoadRequest

BATCH_ROWS = 16_384
TITLE_LINES = 20
_GEOPARQUET_DEFAULT_CRS = "OGC:CRS84"


class UserFile(NamedTuple):
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    declared: Mapping[str, Any]
    """The geometry columns that the file names, the main one first, each with its CRS or None."""


@contextmanager
def open_file(request: LoadRequest) -> Iterator[UserFile]:
    path = Path(request.file).expanduser()
    if not path.exists():
        raise BadInput(f"There is no file {path}. Check the path.")
    readers = dict.fromkeys((".parquet", ".geoparquet", ".pq"), _parquet) | dict.fromkeys(
        (".csv", ".tsv", ".txt"), _csv
    )
    try:
        with readers.get(path.suffix.lower(), _gdal)(path, request) as opened:
            yield opened
    except UnicodeError as error:
        raise BadInput(f"{path} is not {request.encoding} text ({error}). Give its encoding, such as cp1252.") from None
    except (pa.ArrowInvalid, duckdb.Error, DataLayerError, DataSourceError) as error:
        cause = " ".join(str(error).splitlines()[:3])
        raise BadInput(f"{path} could not be loaded: {cause} Nothing was written. Correct the file.") from None


@contextmanager
def _parquet(path: Path, request: LoadRequest) -> Iterator[UserFile]:
    with pq.ParquetFile(path, arrow_extensions_enabled=False) as file:
        native = (json.loads(column.logical_type.to_json()) | {"name": column.path} for column in file.schema)
        declared = {
            column["name"]: column.get("crs") or _GEOPARQUET_DEFAULT_CRS
            for column in native
            if column["Type"] in ("Geometry", "Geography")
        }
        geo = json.loads((file.metadata.metadata or {}).get(b"geo", "{}"))
        for name, column in sorted(geo.get("columns", {}).items(), key=lambda item: item[0] != geo["primary_column"]):
            if column["encoding"] != "WKB":
                raise BadInput(f"{path} has {name!r} in the {column['encoding']} encoding. Save it again as WKB.")
            declared[name] = column.get("crs", _GEOPARQUET_DEFAULT_CRS)
        yield UserFile(file.schema_arrow, file.iter_batches(BATCH_ROWS), declared)


@contextmanager
def _csv(path: Path, request: LoadRequest) -> Iterator[UserFile]:
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        clean = Path(folder) / "rows.csv"
        try:
            with path.open(encoding=request.encoding) as text, clean.open("w", encoding="utf-8") as copy:
                copy.writelines(_from_the_header(text, request.geometry))
        except LookupError:
            raise BadInput(f"{request.encoding!r} is not a text encoding. Give one such as cp1252.") from None
        # Left to choose the first line, DuckDB skips all rows before a ragged one.
        # Only ISO dates are dates: 01/02/2024 stays text, since its month is anyone's guess.
        query = """FROM read_csv(?, skip = 0, header = true, sample_size = -1, decimal_separator = ?,
            max_line_size = 64000000, dateformat = '%Y-%m-%d', auto_type_candidates = ['BIGINT', 'DOUBLE', 'DATE'])"""
        rows = database.sql(query, params=[str(clean), request.decimal]).to_arrow_reader(BATCH_ROWS)
        if len(rows.schema) == 1 and not candidates(rows.schema):
            raise BadInput(f"{path} is empty, or its rows differ in their number of fields. Correct the file.")
        yield UserFile(rows.schema, map(_without_blank_rows, rows), {})


def _from_the_header(lines: Iterator[str], geometry: str | None) -> Iterator[str]:
    """The header is the first line that names the geometry. Titles above it and blank lines are left out."""

    def names_geometry(line: str) -> bool:
        names = [name.strip(' "') for name in re.split("[,;|\t\n]", line.lower())]
        if geometry:
            return geometry.lower().split(",")[0].strip() in names
        return bool(coordinate_pairs(names) or candidates(pa.schema([(name, pa.string()) for name in names])))

    head, quoted = list(islice(lines, TITLE_LINES)), False
    for line in chain(head[next((at for at, line in enumerate(head) if names_geometry(line)), 0) :], lines):
        if quoted or line.strip():
            yield line
        quoted ^= line.count('"') % 2 == 1


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.filter(np.any([np.asarray(column.is_valid()) for column in batch.columns], axis=0))


@contextmanager
def _gdal(path: Path, request: LoadRequest) -> Iterator[UserFile]:
    layers = [name for name, _ in pyogrio.list_layers(path)]
    if request.layer is None and len(layers) > 1:
        raise BadInput(f"{path} has several layers: {', '.join(layers)}. Choose one with --layer.")
    if request.layer is not None and request.layer not in layers:
        raise BadInput(f"{path} has no layer {request.layer!r}. {choices(request.layer, layers)}")
    with pyogrio.open_arrow(path, layer=request.layer, batch_size=BATCH_ROWS, use_pyarrow=True) as (facts, rows):
        declared = {facts["geometry_name"] or "wkb_geometry": facts["crs"]} if facts["geometry_type"] else {}
        yield UserFile(rows.schema, iter(rows), declared)
