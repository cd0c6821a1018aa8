"""The JSON records of the queries, answers, clusterings, rejected and labels topics."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from sketches.limits import MAX_DENSE_K, MAX_K, MAX_KEY_BYTES
from streamproc.drift_records import Drift
from streamproc.errors import InvalidQueryError, UserError

MAX_ISOLATED = 1000
MAX_TYPICAL, MAX_TYPICAL_TOTAL = 1000, 200_000  # for each cluster, and in one answer
MAX_CANDIDATES = 100_000
MAX_QUERY_SECONDS = 600.0
SOLVER_TIMEOUT_SECONDS = 120.0  # for one query, unless its own timeout is longer
MAX_QUERY_BYTES = 1 << 20
EXCERPT_BYTES = 1024

Objective = Literal["k-median", "k-means", "k-center"]
ClusterCount = Annotated[int, Meta(ge=1, le=MAX_K)]
ClusterChoice = ClusterCount | Literal["auto"]
Amount = Annotated[float, Meta(ge=0, le=1e300)]
PointId = int | str | None  # None if the point has no id, or its id needs `store_ids`
Sites = tuple[tuple[float, ...], ...]
# Partition -> the next offset to read: every record below it is covered.
Offsets = dict[Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=0)]]

# JSON has no infinity or NaN, so msgspec writes them as null. These two types accept null when a record is
# decoded, and `__post_init__` removes it, so Python code only sees the types in the first branch.
if TYPE_CHECKING:
    CostInterval = tuple[float, float]
    Representative = list[float]
else:
    CostInterval = tuple[float, float | None]
    Representative = list[float | None]

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def get_utc_now() -> datetime:
    return datetime.now(UTC)


def _restore_open_interval(record: Clustering | CurvePoint) -> None:
    """Replace a null upper end of `record.cost_interval` with infinity."""
    low, high = record.cost_interval
    if high is None:
        force_setattr(record, "cost_interval", (low, math.inf))


class SolverOptions(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The keyword arguments of `Coreset.cluster`. An omitted option takes its value from [clustering]."""

    k: ClusterChoice | None = None
    objective: Objective | None = None
    outliers: Amount | None = None
    min_size: Amount | None = None
    max_size: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    fair: Annotated[float, Meta(gt=0, lt=1)] | bool | None = None
    opening_cost: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    fixed: Annotated[Sites, Meta(max_length=MAX_DENSE_K)] | None = None
    candidates: Annotated[Sites, Meta(max_length=MAX_CANDIDATES)] | None = None


CONSTRAINT_FIELDS = tuple(name for name in SolverOptions.__struct_fields__ if name not in ("k", "objective"))
SITE_FIELDS = ("fixed", "candidates")


class QueryOptions(SolverOptions, frozen=True, kw_only=True):
    """The options of a query, shared by the queries topic, the client and the command line."""

    key: str | int | None = None  # the value of `key_by` whose points to cluster; 17 and "17" are one key
    columns: Annotated[tuple[str | int, ...], Meta(min_length=1)] | None = None  # names, or indices from 0
    group: str | int | None = None
    # Centres to evaluate. The solver does not run.
    centers: Annotated[tuple[tuple[float, ...], ...], Meta(min_length=1, max_length=MAX_K)] | None = None
    curve: tuple[ClusterCount, ClusterCount] | None = None  # also the cost at each k from first to last
    isolated: Annotated[int, Meta(ge=1, le=MAX_ISOLATED)] | None = None  # also this many isolated points
    typical: Annotated[int, Meta(ge=1, le=MAX_TYPICAL)] | None = None  # also this many points of each cluster
    unconstrained: bool = False  # inherit none of the configured constraints

    def __post_init__(self) -> None:
        if self.key is not None:
            _normalize_key(self.key)
        if self.fair and self.group is not None:
            raise ValueError("fair compares groups, so it cannot apply to one group; omit fair or group")
        if self.centers is not None:
            if constraint_names := [name for name in CONSTRAINT_FIELDS if getattr(self, name)]:
                raise ValueError(
                    f"centers are evaluated under no constraint; leave {constraint_names[0]} out"
                )
            if self.k is not None:
                raise ValueError("the number of centers determines k; leave k out")
            if len(set(map(len, self.centers))) > 1:
                raise ValueError("centers differ in length; give each the same number of coordinates")
        if self.curve is not None:
            first, last = self.curve
            if first > last:
                raise ValueError(f"curve runs from {first} down to {last}; give the smaller k first")
            if (total := sum(range(first, last + 1))) > MAX_DENSE_K:
                raise ValueError(
                    f"the values of k in the curve add up to {total:,}, and the limit is {MAX_DENSE_K:,}; "
                    "use a shorter range"
                )


class Query(QueryOptions, frozen=True):
    """A record of the queries topic."""

    request_id: Annotated[str, Meta(min_length=1, max_length=256)]
    offsets: Offsets | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None  # in seconds, capped at MAX_QUERY_SECONDS
    cancel: bool = False  # stop the earlier query with this `request_id`, instead of asking

    @property
    def options(self) -> QueryOptions:
        return QueryOptions(**{name: getattr(self, name) for name in QueryOptions.__struct_fields__})


def make_query_options(**fields: Any) -> QueryOptions:
    """Build `QueryOptions` from plain Python values.

    Raises:
        InvalidQueryError: A field is unknown, has the wrong type or is out of range.
    """
    return _convert_fields(fields, QueryOptions)


def convert_query(fields: dict[str, Any]) -> Query:
    """Like `make_query_options`, for all fields of a query record as JSON values."""
    return _convert_fields(fields, Query)


def _convert_fields[T](fields: dict[str, Any], query_type: type[T]) -> T:
    try:
        return msgspec.convert(fields, query_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidQueryError(f"invalid query: {str(error)[:300]}".replace("`$.", "`")) from None


class TypicalPoint(msgspec.Struct, frozen=True, omit_defaults=True):
    id: PointId
    distance: float  # to the centre of its cluster
    point: list[float] | None = None  # only if `id` is null


class Cluster(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int
    center: list[float]
    size: int | float
    mean_distance: float
    size_interval: tuple[int | float, int | float] | None = None
    representative: Representative | None = None  # a live point near the centre, if there is one
    shares: list[float] = []  # of each of the clustering's `group_names`
    share_errors: list[float] = []
    representative_id: PointId = None
    typical: list[TypicalPoint] = []  # the nearest to the centre first

    def __post_init__(self) -> None:
        # The solver marks a missing representative with NaN coordinates, which stored records hold as nulls.
        if self.representative and (self.representative[0] is None or math.isnan(self.representative[0])):
            force_setattr(self, "representative", None)


class Applied(msgspec.Struct, frozen=True, omit_defaults=True):
    """The constraints that a clustering was solved under. Sites are counted, not listed."""

    outliers: float | None = None
    min_size: float | None = None
    max_size: float | None = None
    fair: float | bool | None = None
    opening_cost: float | None = None
    fixed: int | None = None
    candidates: int | None = None


class Outlier(msgspec.Struct, frozen=True, omit_defaults=True):
    point: list[float]
    weight: float  # the weight of the live points that it represents
    distance: float  # to the nearest centre
    id: PointId = None


class Tie(msgspec.Struct, frozen=True):
    """The points whose cost plus offset, at each of `clusters`, is within `margin` of their minimum."""

    group: Annotated[int, Meta(ge=0)]  # the row of `label_offsets`
    clusters: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)]  # indices, not ids
    weights: tuple[Amount, ...]  # the proportions in which the points are divided among `clusters`
    margin: Amount


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["born", "died", "merged", "split"]
    cluster: int
    others: list[int] = []  # the ids that it merged into or split from


class CurvePoint(msgspec.Struct, frozen=True):
    k: int
    cost: float
    cost_interval: CostInterval

    def __post_init__(self) -> None:
        _restore_open_interval(self)


class IsolatedPoint(msgspec.Struct, frozen=True, omit_defaults=True):
    point: list[float]
    distance: float
    id: PointId = None


class Clustering(msgspec.Struct, frozen=True, kw_only=True):
    """A record of the clusterings topic. The upper end of `cost_interval` is null if it is unbounded."""

    stream: str
    key: str | None = None  # the value of `key_by`. Each key has its own `sequence`, ids and `changes`
    sequence: int
    time: datetime = msgspec.field(default_factory=get_utc_now)
    objective: str
    k: int
    points: int
    cost: float
    cost_interval: CostInterval
    exact: bool
    fitted: bool = True  # false if the centres were given, as in a query with `centers`
    coreset_size: int
    clusters: list[Cluster]
    changes: list[Change] = []
    next_id: int = 0  # no cluster of the sequence has had this id, or a higher one
    columns: list[str] = []  # the names of a centre's coordinates, if they have any
    positions: list[int] = []  # the indices of the selected columns, if a query selected any
    metric: str = "euclidean"
    scale: list[float] | None = None  # distances are measured after dividing each coordinate by this
    projection: tuple[int, int] | None = None  # or after a random projection, of this size and seed
    fill: list[float] | None = None  # replaces missing coordinates
    group: str | None = None  # the only group that was clustered
    weight: str | None = None  # the field that sizes are sums of. Without one, they count points
    offsets: dict[int, int] = {}
    window: float | None = None  # in seconds; it covers each partition from `tails` up to `offsets`
    tails: dict[int, int] = {}
    cutoff: datetime | None = None  # with a window: points with an event time up to this have expired
    rejected: int = 0
    unmatched_deletes: int = 0
    repeated_items: int = 0
    warnings: list[str] = []
    curve: list[CurvePoint] = []
    isolated: list[IsolatedPoint] = []
    estimated: list[str] = []  # which of cost, radius, sizes, shares and outliers come from a sample
    constraints: Applied | None = None
    infeasible: str | None = None  # why the data cannot satisfy the configured constraints
    solver_error: str | None = None  # any other reason why they were not applied, such as a timeout
    outliers: list[Outlier] = []  # the farthest first
    outlier_weight: float = 0.0  # the total weight of the outliers, listed or not
    opening_cost: float = 0.0  # the part of `cost` that is due to opening centres
    # A point belongs to the cluster with the minimum cost plus offset. One row, or one for each group name.
    label_offsets: list[list[float]] | None = None
    label_ties: list[Tie] = []
    group_names: list[str] = []
    group_column: str | None = None  # the field that holds a point's group
    key_column: str | None = None  # the field that holds a point's key
    drift: Drift | None = None  # the latest comparison with the baseline of [drift]

    def __post_init__(self) -> None:
        _restore_open_interval(self)

    @property
    def is_empty(self) -> bool:
        """Whether there are no live points and no unmatched deletions. Such a record ends a key."""
        return not (self.points or self.unmatched_deletes)


class KeyedEntry(NamedTuple):
    """A key's clustering, with the metadata that its Kafka headers hold."""

    clustering: Clustering
    digest: bytes | None = None  # of the solver's input
    # The latest records of all keys, up to this one, account for every event below these offsets.
    covered_offsets: dict[int, int] | None = None


class KeyedBatch(NamedTuple):
    """One transaction on the clusterings topic of a keyed stream."""

    entries: list[KeyedEntry]
    deleted_keys: list[str]  # keys that have long been empty, and get tombstones


class SequenceCounters(msgspec.Struct, frozen=True):
    """The fields of a clustering record that must never decrease."""

    sequence: Annotated[int, Meta(ge=0, le=2**62)]
    next_id: Annotated[int, Meta(ge=0, le=2**62)]


class Answer(Clustering, frozen=True, kw_only=True):
    request_id: str

    @classmethod
    def from_clustering(cls, clustering: Clustering, request_id: str) -> Answer:
        fields = {name: getattr(clustering, name) for name in Clustering.__struct_fields__}
        return cls(request_id=request_id, **fields)


class Refusal(msgspec.Struct, frozen=True):
    """The answer to a query that cannot be served."""

    request_id: str
    error: str


class Rejected(msgspec.Struct, frozen=True):
    """A rejected event record. `value` is a prefix of its value, with invalid UTF-8 bytes escaped."""

    reason: str
    partition: int
    offset: int
    value: str | None

    @classmethod
    def from_record(cls, reason: str, partition: int, offset: int, value: bytes | None) -> Rejected:
        excerpt = None if value is None else value[:EXCERPT_BYTES].decode(errors="backslashreplace")
        return cls(reason, partition, offset, excerpt)


class Label(msgspec.Struct, frozen=True, gc=False):
    """An event's cluster. The record's key is the id, and a tombstone means that the id has no point.

    `cluster` and `distance` are null if no distance to a centre can be computed.
    """

    id: str | None  # 17 and "17" are one id
    cluster: int | None
    distance: float | None  # to the cluster's centre, under the stream's metric and scale
    sequence: int  # of the clustering that was used
    partition: int  # of the event in the events topic
    offset: int
    row: int = 0  # within an Arrow frame
    expires: datetime | msgspec.UnsetType = msgspec.UNSET  # with a window: when the event leaves it
    key: str | msgspec.UnsetType | None = msgspec.UNSET  # with `key_by`: the key whose clustering was used


class BadQuery(InvalidQueryError):
    """A malformed record on the queries topic. It gets a refusal if its `request_id` could be decoded."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class _Envelope(msgspec.Struct):
    request_id: Annotated[str, Meta(min_length=1, max_length=256)]
    error: str | None = None


def encode(record: Query | Clustering | Refusal | Rejected | Drift) -> bytes:
    """Serialise a record as JSON. An infinite interval end becomes null."""
    return msgspec.json.encode(record)


def decode_query(value: bytes | None) -> Query:
    """Decode a record of the queries topic. Any invalid `value` raises `BadQuery` and no other exception."""
    if value is None or len(value) > MAX_QUERY_BYTES:
        raise BadQuery(f"a query is a JSON object of at most {MAX_QUERY_BYTES:,} bytes")
    request_id = None
    try:
        request_id = msgspec.json.decode(value, type=_Envelope).request_id
        return msgspec.json.decode(value, type=Query)
    except _DECODE_ERRORS as error:
        raise BadQuery(f"invalid query: {str(error)[:300]}", request_id) from None


def decode_answer(value: bytes) -> Answer | Refusal:
    """Decode a record of the answers topic, or raise `UserError`."""
    envelope = _decode(value, _Envelope, "an answer")
    if envelope.error is not None:
        return Refusal(envelope.request_id, envelope.error)
    return _decode(value, Answer, "an answer")


def decode_clustering(value: bytes) -> Clustering:
    """Decode a record of the clusterings topic, or raise `UserError`."""
    return _decode(value, Clustering, "a clustering")


def decode_sequence_counters(value: bytes) -> SequenceCounters:
    """Decode only the counters of a clustering record, or raise `UserError`. Other fields may be invalid."""
    return _decode(value, SequenceCounters, "a clustering")


def find_latest_clustering[Record](
    records: Iterable[Record],
    get_value: Callable[[Record], bytes | None],
    on_error: Callable[[Record, UserError], object] | None = None,
) -> tuple[Clustering, Record] | None:
    """Return the newest valid clustering and the record that holds it, or None if there is none.

    Args:
        records: Records of the clusterings topic, newest first. They are consumed lazily.
        get_value: Returns a record's value. Tombstones are skipped.
        on_error: Called for each record that is skipped because it cannot be decoded.
    """
    for record in records:
        if value := get_value(record):
            try:
                return decode_clustering(value), record
            except UserError as error:
                if on_error is not None:
                    on_error(record, error)
    return None


def decode_live_clusterings(values: Iterable[bytes | None]) -> dict[str, Clustering]:
    """Decode the last record of each key, and return those of live keys, sorted by key.

    Tombstones, records that cannot be decoded and records of empty keys are skipped.
    """
    clusterings = {}
    for value in filter(None, values):
        with suppress(UserError):
            record = decode_clustering(value)
            if record.key is not None and not record.is_empty:
                clusterings[record.key] = record
    return dict(sorted(clusterings.items()))


def resolve_key(key: str | int | None, key_by: str | None) -> str | None:
    """Return `key` as text, or raise `InvalidQueryError` unless it is given exactly if `key_by` is set."""
    if key is None and key_by is not None:
        raise InvalidQueryError(f"this stream has one clustering for each `{key_by}`; give a key")
    if key is not None and key_by is None:
        raise InvalidQueryError("this stream has no keys; leave key out, or set key_by in its configuration")
    return None if key is None else _normalize_key(key)


def _normalize_key(key: str | int) -> str:
    try:
        byte_count = len(str(key).encode())
    except UnicodeEncodeError:
        raise InvalidQueryError("the key is not valid Unicode text; give it in UTF-8") from None
    if byte_count > MAX_KEY_BYTES:
        raise InvalidQueryError(f"the key has {byte_count:,} bytes, and no key has over {MAX_KEY_BYTES:,}")
    return str(key)


def decode_rejected(value: bytes) -> Rejected:
    """Decode a record of the rejected topic, or raise `UserError`."""
    return _decode(value, Rejected, "a rejected record")


def _decode[T](value: bytes, record_type: type[T], description: str) -> T:
    try:
        return msgspec.json.decode(value, type=record_type)
    except _DECODE_ERRORS as error:
        raise UserError(f"the record is not {description}: {error}") from None
