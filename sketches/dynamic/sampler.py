"""Assignment of items to strata: an item of weight w is in stratum j or above with probability min(1, w / 2^j).

Without weights, an item is in stratum j with probability 2^-(j+1). The stratum is a function of the item's hash,
so a deletion reaches the same stratum as its insertion. For any number of live points, the high strata hold few
enough items for a K-set to decode all of them.
"""

import numpy as np

from sketches.hashing import U64, mix_bits
from sketches.jit import lean_inlined

STRATA = range(-50, 104)  # every stratum that a weight from MIN_WEIGHT to MAX_WEIGHT can reach


@lean_inlined
def compute_stratum(item_hash: np.uint64, weight: float) -> int:
    """Return floor(log2(weight / u)), where u in (0, 1] is derived from `item_hash`."""
    uniform = np.float64(np.int64(mix_bits(item_hash + U64(1)) >> U64(11)) + 1) * 2.0**-53
    return int(np.float64(weight / uniform).view(np.int64) >> 52) - 1023


def compute_tail_probability(stratum: int, weights: np.ndarray) -> np.ndarray:
    """Return, for each of `weights`, the probability that an item is in `stratum` or a higher one."""
    return np.minimum(weights / 2.0**stratum, 1)
