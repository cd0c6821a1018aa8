"""The file of `Clustering.save`: an uncompressed .npz archive, which `numpy.load` also reads.

Format 1 has one member for each numeric array that is set, under the attribute's name. The member `clustering` holds
the other attributes and `version`, as the UTF-8 bytes of a JSON object.
"""

import os
import zipfile
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from sketches.atomic_file import open_atomic_file
from sketches.errors import CorruptDataError
from sketches.ids import list_ids, stack_ids
from sketches.space import Projection, create_space
from sketches.validation import validate_coordinates

VERSION = 1
MAX_MAGNITUDE = 1e300  # so that sums are finite too
HEADER_MEMBER = "clustering"
# The axes of each array. Axes with the same name have the same length.
REQUIRED_SHAPES = {
    "centers": ("clusters", "dim"),
    "ids": ("clusters",),
    "sizes": ("clusters",),
    "size_intervals": ("clusters", "bounds"),
    "mean_distances": ("clusters",),
    "representatives": ("clusters", "dim"),
}
OPTIONAL_SHAPES = {
    "outliers": ("outliers", "dim"),
    "outlier_weights": ("outliers",),
    "offsets": ("offset_rows", "clusters"),
    "shares": ("clusters", "groups"),
    "share_errors": ("clusters", "groups"),
}
ID_AXES = {"representative_ids": "clusters", "outlier_ids": "outliers"}

type _Index = Annotated[int, msgspec.Meta(ge=0)]


class _Version(msgspec.Struct):
    version: int


class _Header(_Version):
    cost: float
    cost_interval: tuple[float, float | None]  # JSON has no infinity
    objective: Literal["k-median", "k-means", "k-center"]
    exact: bool
    fitted: bool
    changes: list[tuple[Literal["born", "died", "merged", "split"], int, tuple[int, ...]]]
    next_id: _Index
    warnings: list[str]
    metric: str
    scale: tuple[float, ...] | None
    projection: tuple[_Index, _Index] | None  # size and seed
    columns: tuple[str, ...] | None
    representative_ids: list[int | str | None] | None
    outlier_ids: list[int | str | None] | None
    opening_cost: float
    ties: list[tuple[_Index, tuple[_Index, ...], tuple[float, ...], float]]
    group_names: tuple[str, ...] | None


def write_fields(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Write the `fields` of a `Clustering` to `path` atomically. Only the owner can read the file."""
    space = fields["space"]
    values = {"version": VERSION, "metric": space.metric, "scale": space.scale, **fields}
    values["projection"] = space.projection and space.projection[1:]
    values |= {name: list_ids(ids, len(ids)) for name in ID_AXES if (ids := fields[name]) is not None}
    header = _Header(**{name: values[name] for name in _Header.__struct_fields__})
    text = msgspec.json.encode(header, enc_hook=lambda array: array.tolist())
    arrays = {name: fields[name] for name in REQUIRED_SHAPES | OPTIONAL_SHAPES if fields[name] is not None}
    with open_atomic_file(path, permissions=0o600) as file:
        np.savez(file, allow_pickle=False, **arrays | {HEADER_MEMBER: np.frombuffer(text, np.uint8)})


def read_fields(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the fields that `write_fields` wrote. Each of `changes` and `ties` is a plain tuple.

    Raises:
        CorruptDataError: The file is damaged, or has another format or version.
        OSError: The file cannot be read.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {
                    name.removesuffix(".npy"): _read_array(archive, name)
                    for name in archive.namelist()
                    if name.removesuffix(".npy") in (HEADER_MEMBER, *REQUIRED_SHAPES, *OPTIONAL_SHAPES)
                }
            return _parse_members(members)
        except zipfile.BadZipFile as error:
            reason = f"{error}. The command line's JSON is read by streamproc.results.result_of"
        except (ValueError, EOFError, OSError, RuntimeError, MemoryError, msgspec.DecodeError) as error:
            reason = str(error)
    raise CorruptDataError(f"{path} is not a valid file from Clustering.save: {reason}")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # so the file's size bounds the memory
        raise ValueError(f"{name} is compressed")
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _parse_members(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if HEADER_MEMBER not in arrays:
        raise ValueError(f"it has no member {HEADER_MEMBER!r}")
    text = arrays.pop(HEADER_MEMBER).tobytes()
    if (version := msgspec.json.decode(text, type=_Version).version) != VERSION:
        raise ValueError(f"it has format {version}, and this version reads {VERSION}; upgrade streamproc")
    header = msgspec.json.decode(text, type=_Header)
    dim = _validate_shapes(header, arrays)["dim"]
    space = create_space(
        dim, header.metric, header.scale, header.projection and Projection(dim, *header.projection)
    )
    for name, array in arrays.items():
        if name in ("centers", "outliers"):
            validate_coordinates(array, name, space, dim)
        elif name not in ("representatives", "size_intervals") and not (abs(array) <= MAX_MAGNITUDE).all():
            raise ValueError(f"{name} has a value that is not finite")
    fields: dict[str, Any] = msgspec.structs.asdict(header) | arrays
    for name in ("version", "metric", "scale", "projection"):
        del fields[name]
    for name in ID_AXES:
        fields[name] = None if fields[name] is None else stack_ids(fields[name])
    low, high = header.cost_interval
    return fields | {"space": space, "cost_interval": (low, np.inf if high is None else high)}


def _validate_shapes(header: _Header, arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """Return the length of each axis, or raise `ValueError` if the fields disagree."""
    if missing := REQUIRED_SHAPES.keys() - arrays.keys():
        raise ValueError(f"it has no member {min(missing)!r}")
    lengths = {"bounds": 2}
    list_axes = ID_AXES | {"columns": "dim", "group_names": "groups"}
    for name, axis in list_axes.items():
        if (values := getattr(header, name)) is not None:
            lengths[axis] = len(values)
    for name, array in arrays.items():
        axes = (REQUIRED_SHAPES | OPTIONAL_SHAPES)[name]
        expected_shape = tuple(map(lengths.setdefault, axes, array.shape, strict=False))
        kinds = "i" if name == "ids" else "if"
        if array.ndim != len(axes) or array.shape != expected_shape or array.dtype.kind not in kinds:
            raise ValueError(f"{name} has the shape {array.shape} and the type {array.dtype}")
    if lengths.get("offset_rows", 1) not in (1, lengths.get("groups")):
        raise ValueError("offsets do not match group_names")
    for _, clusters, weights, _ in header.ties:
        if len(clusters) != len(weights) or max(clusters, default=np.inf) >= lengths["clusters"]:
            raise ValueError("ties do not match the clusters")
    return lengths
