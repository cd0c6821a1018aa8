"""The embedding of a large sample in float32, which halves the solver's memory and the time to read it."""

import numpy as np

from sketches.coresets.sample import WeightedSample
from sketches.space import Space
from sketches.threads import map_tasks

BLOCK_SIZE = 1 << 17  # the coordinates that are converted at a time
UNIT_NORM_TOLERANCE = 5e-7  # vectors that were normalized in float32 are this close to unit length


def embed_compactly(sample: WeightedSample) -> np.ndarray:
    """Return the embedded points, in float32 if the stored ones fit it. The result may be `stored_points` itself.

    It depends on the points' values, and not on the type in which they are stored.
    """
    stored, space, block_rows = sample.stored_points, sample.space, BLOCK_SIZE // sample.dim + 1
    spans = [slice(start, start + block_rows) for start in range(0, len(stored), block_rows)]
    with np.errstate(over="ignore"):
        fits_float32 = stored.dtype == np.float32 or all(
            np.array_equal(stored[span].astype(np.float32), stored[span]) for span in spans
        )
    if not fits_float32 or space not in (Space("euclidean"), Space("cosine")):
        return space.embed(sample.points)
    rows = stored.astype(np.float32, copy=False)
    if not space.spherical:
        return rows

    def compute_norms(span: slice) -> np.ndarray:
        block = rows[span].astype(np.float64)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", block, block)))

    norms = np.concatenate(map_tasks(compute_norms, spans))
    if np.abs(norms - 1).max() <= UNIT_NORM_TOLERANCE:
        return rows
    out, factors = np.empty_like(rows) if rows is stored else rows, 1 / norms[:, None]
    map_tasks(lambda span: np.multiply(rows[span], factors[span], out=out[span]), spans)
    return out
