"""Reads the Parquet, Arrow and CSV files that some paths name, as one Arrow table.

Pyarrow finds the files, unifies their types and scans the Parquet ones. Its scanner is not used for
the other two formats: it cannot open an Arrow stream or keep our mapping of an Arrow file, and it
guesses the types in a CSV file from the first block alone.
"""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import csv
from pyarrow import dataset as arrow_dataset

from .._errors import ArgumentError
from . import locations, names

PathName = str | os.PathLike[str]
_TEXT_SUFFIX = re.compile(r"\.(csv|tsv)(\.(bz2|gz|lz4|zst))?$", re.IGNORECASE)


class _Shard(NamedTuple):
    """One of the table's files."""

    path: str
    schema: pa.Schema
    rows: int
    table: pa.Table = None  # None for Parquet, whose columns are read once they are chosen


def read_files(
    source: PathName | Iterable[PathName], wanted: Sequence[Hashable] | None
) -> pa.Table:
    """Returns a table with the columns that `wanted` needs, or else those of the first file."""
    paths, root = _find_files(source)
    shards = [_open_shard(path) for path in paths]
    partitions = _partition_values(paths, root)
    stored = dict.fromkeys(name for shard in shards for name in shard.schema.names)
    if wanted is None:
        chosen = names.without_pandas_index(shards[0].schema)
        chosen += [key for key in partitions if key not in stored]
    else:
        found = names.find_members(wanted, list(stored | partitions))
        chosen = list(dict.fromkeys(member.column for member in found.values()))
    table = _join(shards, _unify_types(shards, [name for name in chosen if name in stored]))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if keys := [name for name in chosen if name not in stored]:
        owners = np.arange(len(shards), dtype=np.int32).repeat([shard.rows for shard in shards])
        columns |= {key: pa.DictionaryArray.from_arrays(owners, partitions[key]) for key in keys}
    return pa.table(columns)


def _find_files(source: PathName | Iterable[PathName]) -> tuple[list[str], str]:
    """Returns the files, and the folder beneath which a ``key=value`` folder is a partition."""
    given = [source] if isinstance(source, (str, os.PathLike)) else source
    places = [os.path.abspath(os.path.expanduser(each)) for each in given]
    files = [file for place in places for file in _files_at(place)]
    if given is not source and os.path.exists(places[0]):
        return files, places[0] if os.path.isdir(places[0]) else os.path.dirname(places[0])
    try:
        root = os.path.commonpath([os.path.dirname(file) for file in files])
    except ValueError:  # they are on several drives
        return files, ""
    while "=" in os.path.basename(root):  # all the files may be of one partition
        root = os.path.dirname(root)
    return files, root


def _files_at(place: str) -> list[str]:
    """Returns the files that one path, folder or pattern stands for, sorted by name."""
    if os.path.isfile(place):
        return [place]
    if os.path.isfile(os.path.join(place, "state.json")):
        # Hugging Face's save_to_disk wrote this folder. Its caches, beside the shards, repeat rows.
        place = os.path.join(glob.escape(place), "data-*-of-*.arrow")
    if os.path.isdir(place):
        listed = arrow_dataset.dataset(place, schema=pa.schema([])).files  # which opens none
        files = [os.path.normpath(file) for file in listed]
    else:
        matches = sorted(glob.glob(place, recursive=True))
        files = list(dict.fromkeys(file for match in matches for file in _files_at(match)))
    if not files:
        raise FileNotFoundError(f"found no file at {place}")
    return files


@contextlib.contextmanager
def _blaming(cause: str, advice: str = "") -> Iterator[None]:
    """Turns an error of pyarrow's into one of ours that starts with the cause."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise ArgumentError(f"{cause}: {error}\n{advice}".rstrip()) from None


def _open_shard(path: str) -> _Shard:
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if not is_parquet and (suffix := _TEXT_SUFFIX.search(path)):
        table = _read_text(path, "," if suffix[1].lower() == "csv" else "\t")
        return _Shard(path, table.schema, len(table), table)
    advice = "To read only some of a folder's files, pass a pattern such as 'data/*.parquet'."
    with _blaming(f"{path} is not a whole Parquet or Arrow file, nor named .csv or .tsv", advice):
        if is_parquet:
            (fragment,) = arrow_dataset.dataset(path, schema=pa.schema([])).get_fragments()
            return _Shard(path, fragment.physical_schema, fragment.metadata.num_rows)
        table = locations.read_mapped(path)
    return _Shard(path, table.schema, len(table), table)


def _read_text(path: str, delimiter: str) -> pa.Table:
    """Reads a CSV file. One in another dialect is refused, since it would pass for other data."""
    advice = (
        f"Expected UTF-8 text with the column names in its first line and {delimiter!r} between "
        "the columns. For any other, pass the result of pyarrow.csv.read_csv or pandas.read_csv."
    )
    options = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    with _blaming(f"{path} cannot be read as a CSV file", advice):
        table = csv.read_csv(path, parse_options=options)
        header = table.column_names
    if len(header) == 1 and (other := re.search(r"[,;\t|]", header[0])):
        raise ArgumentError(f"{path}: its columns are separated by {other[0]!r}.\n{advice}")
    if len(set(header)) < len(header):
        raise ArgumentError(f"{path}: its first line repeats a name: {header}.\n{advice}")
    for field in table.schema:
        if pa.types.is_binary(field.type):
            raise ArgumentError(f"{path}: column {field.name!r} is not UTF-8 text.\n{advice}")
    return table


def _partition_values(paths: list[str], root: str) -> dict[str, object]:
    """Returns, for each hive partition key, an array with each file's value: int32 or text."""
    folders = [f"/{os.path.dirname(path)[len(root) :]}/".replace(os.sep, "/") for path in paths]
    keys = dict.fromkeys(unquote(k) for each in folders for k in re.findall("/([^/=]+)=", each))
    hive = arrow_dataset.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    rows = [arrow_dataset.get_partition_keys(hive.parse(folder)) for folder in folders]
    columns = {key: pa.array([row.get(key) for row in rows], pa.string()) for key in keys}
    for key, text in columns.items():
        with contextlib.suppress(pa.ArrowInvalid):
            columns[key] = text.cast(pa.int32())
    return columns


def _unify_types(shards: list[_Shard], chosen: list[str]) -> pa.Schema:
    """Returns a schema in which each chosen column has a type that holds every file's values."""
    # Each distinct type, with a file that has it. An extension type may have no hash.
    found: dict[str, list[tuple[pa.DataType, str]]] = {name: [] for name in chosen}
    for shard in shards:
        present = [field for field in shard.schema if field.name in found]
        names.positions_of(None, [field.name for field in present])  # which refuses a repeated name
        for field in present:
            if all(field.type != kind for kind, _ in found[field.name]):
                found[field.name].append((field.type, shard.path))
    return pa.schema([(name, _common_type(name, kinds)) for name, kinds in found.items()])


def _common_type(name: str, types_and_files: list[tuple[pa.DataType, str]]) -> pa.DataType:
    kinds = [kind for kind, _ in types_and_files]
    if len(kinds) == 1:
        return kinds[0]
    decoded = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds)
    listed = " and ".join(f"{kind} in {path}" for kind, path in types_and_files)
    with _blaming(f"the files disagree on column {name!r}, which is {listed}"):
        schemas = [pa.schema([(name, kind)]) for kind in decoded]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _join(shards: list[_Shard], schema: pa.Schema) -> pa.Table:
    """Returns the rows of all the files. A column that a file lacks is null there."""
    tables = []
    for is_parquet, group in itertools.groupby(shards, lambda shard: shard.table is None):
        if is_parquet:
            paths = [shard.path for shard in group]
            with _blaming(f"cannot read the Parquet files from {paths[0]} to {paths[-1]}"):
                tables.append(arrow_dataset.dataset(paths, schema=schema).to_table())
        else:
            tables += [_with_types(shard, schema) for shard in group]
    return pa.concat_tables(tables)


def _with_types(shard: _Shard, schema: pa.Schema) -> pa.Table:
    """Returns the file's rows in that schema. Only a column of another type is copied."""
    present = set(shard.schema.names)
    columns = {}
    for field in schema:
        with _blaming(f"{shard.path}: column {field.name!r} does not fit {field.type}"):
            columns[field.name] = (
                shard.table[field.name].cast(field.type)
                if field.name in present
                else pa.nulls(shard.rows, field.type)
            )
    return pa.table(columns)
