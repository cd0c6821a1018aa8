"""Columns in which one cell holds a complete point: lists, sparse vectors and geometries."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.geography import split_words
from streamproc.column_names import ColumnIndex
from streamproc.files.geometry import infer_point_dim, is_geometry_column, parse_points
from streamproc.files.parsing import is_missing

# "geojson" is the `coordinates` list of a nested GeoJSON point. "geometry" is WKT, WKB or GeoJSON in one cell.
type VectorEncoding = Literal["list", "sparse", "geojson", "geometry"]

# [1.5, 2] from pandas and pgvector, {1.5,2} from PostgreSQL, or [ 1.5  2. ] from NumPy.
_LIST_LITERAL = re.compile(
    r"\s*[\[{]\s*(?:[-+]?\.?\d|nan|None|null)(?:[-+\d.eE,\s]|nan|None|null|inf)*+[\]}]\s*"
)
# What repr() adds to an array, a tensor or a list of NumPy scalars.
_ARRAY_WRAPPER = re.compile(r"\s*(?:array|tensor)\((\[.*\])[^\[\]]*\)\s*", re.DOTALL)
_SCALAR_WRAPPER = re.compile(r"np\.\w+\(([^()]*)\)")
_NESTED_LITERAL = re.compile(
    r"\s*(?:array\(|tensor\()?[\[{]\s*(?:array\()?[\[{]\s*[-+\[]?\.?\d[-+\d.eE,\s\[]*[\]}]"
)
# Spark's (6,[0,3],[1.0,2.0]) and pgvector's {1:1.0,4:2.0}/6.
_SPARSE_LITERAL = re.compile(r"\s*(?:\(\d+, ?\[[\d, ]*\], ?\[.*\]\)|\{[-+\d.eE:, ]*\}/\d+)\s*")
_LIST_DELIMITERS = "[]{} \t\n"
_VECTOR_WORDS = {
    "point",
    "vector",
    "vec",
    "embedding",
    "embeddings",
    "emb",
    "features",
    "coordinates",
    "coords",
}
_ID_LIST_WORDS = {"id", "ids", "tags", "labels", "tokens", "indices", "categories", "codes", "keys", "mask"}
_NON_POINT_TYPES = {"LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon"}
_MIN_EMBEDDING_DIM = 8
_SAMPLE_COUNT = 20

_SPARSE_PROBLEM = "holds sparse vectors {}; save them as dense lists, as .toarray().tolist() does"
_NESTED_PROBLEM = "holds nested arrays; flatten each to one list, as .ravel().tolist() does"
_NON_POINT_PROBLEM = "holds geometries that are not points; replace each by its centroid"


@dataclass(frozen=True)
class VectorColumn:
    """A column that may hold complete points.

    Attributes:
        encoding: How a cell encodes its point.
        dim: The number of coordinates, or 0 if `problem` is set.
        is_evident: Whether the column takes precedence over scalar numeric columns without the user's choice.
        exclusion: Why the column is selected only on request, such as "lists of ids".
        problem: Why the column cannot be read, as a predicate whose subject is the column.
        indices_column: For a sparse vector, the index of the column that lists its non-zero positions.
    """

    encoding: VectorEncoding
    dim: int = 0
    is_evident: bool = True
    exclusion: str | None = None
    problem: str | None = None
    indices_column: int | None = None


def is_list_literal(value: object) -> bool:
    """Return whether `value` is text that spells a flat list of numbers."""
    return isinstance(value, str) and _LIST_LITERAL.fullmatch(_strip_wrappers(value)) is not None


def detect_vector_column(
    index: int, columns: ColumnIndex, samples: Sequence[Sequence[object]], expected_dim: int | None
) -> VectorColumn | None:
    """Describe column `index` if its cells are lists or geometries. Otherwise return None.

    Args:
        index: The column to examine.
        columns: All columns, since sparse vectors and GeoJSON points span several fields of one struct.
        samples: The first non-missing values of each column.
        expected_dim: The dimension of the stream that the points are for, if there is one.
    """
    values = samples[index][:_SAMPLE_COUNT]
    if not values or isinstance(values[0], int | float):
        return None
    parent, dot, field = columns.names[index].rpartition(".")

    def find_sibling(name: str) -> int | None:
        return columns.find_column(parent + dot + name)

    if isinstance(values[0], list):
        if field == "values" and (indices := find_sibling("indices")) is not None:
            size = find_sibling("size")
            return _describe_sparse(values, indices, samples[indices], [] if size is None else samples[size])
        if field == "indices" and find_sibling("values") is not None:
            return VectorColumn("list", len(values[0]), exclusion="indices of sparse vectors")
        types = find_sibling("type") if field == "coordinates" else None
        if types is not None and (geojson := _describe_geojson(values, samples[types], expected_dim)):
            return geojson
    elif is_geometry_column(values):
        X, is_invalid = parse_points(values)
        if is_invalid.mean() > 0.5:
            return VectorColumn("geometry", exclusion="not points", problem=_NON_POINT_PROBLEM)
        return VectorColumn("geometry", infer_point_dim(X, expected_dim))
    return _describe_lists(columns.names[index], values)


def parse_list_column(column: pa.ChunkedArray | list[object]) -> pa.ChunkedArray | list[object]:
    """Split list literals into Arrow lists of float64 or, if some item is not a number, Python lists of text."""
    if not isinstance(column, list):
        text = pc.ascii_trim(column.cast(pa.large_string()), _LIST_DELIMITERS)
        text = pc.if_else(pc.is_in(text, pa.array(["", "nan", "NaN"])), None, text)
        with suppress(pa.ArrowInvalid):
            items = pc.ascii_split_whitespace(pc.replace_substring(text, ",", " "))
            return items.cast(pa.list_(pa.float64()))
        column = column.to_pylist()
    return [_split_list_literal(value) if isinstance(value, str) else value for value in column]


def _describe_lists(name: str, values: Sequence[object]) -> VectorColumn | None:
    is_text = isinstance(values[0], str)
    if isinstance(values[0], str):
        if _SPARSE_LITERAL.fullmatch(values[0]):
            return VectorColumn("sparse", problem=_SPARSE_PROBLEM.format("as text"))
        if _NESTED_LITERAL.match(values[0]):
            return VectorColumn("list", problem=_NESTED_PROBLEM)
        if not any(map(is_list_literal, values[:3])):
            return None
        values = [_split_list_literal(str(value)) if is_list_literal(value) else None for value in values]
    lists = [value for value in values if isinstance(value, list) and value]
    if not lists:
        return None
    words = split_words(name)
    is_id_list = bool(words) and words[-1] in _ID_LIST_WORDS
    if isinstance(lists[0][0], list):
        has_floats = _contains_float(lists[0])
        return VectorColumn("list", problem=_NESTED_PROBLEM) if has_floats and not is_id_list else None
    if not is_text and not any(type(item) in (int, float) for item in lists[0]):
        return None
    dim, count = Counter(map(len, lists)).most_common(1)[0]
    if is_id_list:
        return VectorColumn("list", dim, exclusion="lists of ids")
    if not _VECTOR_WORDS.isdisjoint(words):
        return VectorColumn("list", dim)
    if count < 0.75 * len(lists):
        return VectorColumn("list", dim, exclusion="lists of varying length")
    if is_text and (dim == 1 or 2 * len(lists) < len(values)):
        return None
    is_integral = all(str(item).lstrip("-").isdecimal() for items in lists for item in items[:_SAMPLE_COUNT])
    return VectorColumn("list", dim, is_evident=dim >= _MIN_EMBEDDING_DIM or not is_integral)


def _describe_sparse(
    values: Sequence[object], indices_column: int, indices: Sequence[object], sizes: Sequence[object]
) -> VectorColumn:
    """Describe a struct of `size`, `indices` and `values`. Spark leaves the first two null in a dense vector."""
    if sizes and isinstance(size := sizes[0], int | float) and 1 <= size < 2**63:
        return VectorColumn("sparse", int(size), indices_column=indices_column)
    if not indices and isinstance(values[0], list) and values[0]:
        return VectorColumn("sparse", len(values[0]), indices_column=indices_column)
    return VectorColumn("sparse", problem=_SPARSE_PROBLEM.format("without a `size` field"))


def _describe_geojson(
    values: Sequence[object], types: Sequence[object], expected_dim: int | None
) -> VectorColumn | None:
    type_counts = Counter(map(str, types[:_SAMPLE_COUNT]))
    if sum(type_counts[name] for name in _NON_POINT_TYPES) > type_counts["Point"]:
        return VectorColumn("geojson", exclusion="not points", problem=_NON_POINT_PROBLEM)
    if not type_counts["Point"]:
        return None
    X = np.full((len(values), 3), np.nan)
    for point, position in zip(X, values, strict=True):
        # An invalid position is reported with its line during conversion.
        with suppress(ValueError, TypeError, OverflowError):
            if isinstance(position, list):
                point[: len(position)] = position[:3]
    return VectorColumn("geojson", infer_point_dim(X, expected_dim))


def _contains_float(nested: object) -> bool:
    while isinstance(nested, list) and nested and isinstance(nested[0], list):
        nested = nested[0]
    return isinstance(nested, list) and any(isinstance(item, float) for item in nested)


def _strip_wrappers(text: str) -> str:
    if "(" not in text:
        return text
    array = _ARRAY_WRAPPER.fullmatch(text)
    return _SCALAR_WRAPPER.sub(r"\1", array[1] if array else text)


def _split_list_literal(text: str) -> list[str] | None:
    text = _strip_wrappers(text).strip(_LIST_DELIMITERS)
    return None if is_missing(text) else text.replace(",", " ").split()
