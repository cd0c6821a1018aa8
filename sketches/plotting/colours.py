"""The colour of a cluster, which is the same in every view."""

import colorsys

INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def get_cluster_colour(cluster_id: int) -> str:
    """Return a CSS hex colour that is visible on white and on black. Consecutive ids get distant hues."""
    hue = (0.58 + cluster_id * INVERSE_GOLDEN_RATIO) % 1
    lightness = (0.42 if 0.11 < hue < 0.53 else 0.58) + (0, -0.07, 0.05)[cluster_id % 3]
    return "#" + bytes(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, lightness, 0.68)).hex()
