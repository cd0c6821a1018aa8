"""Comparison of the live points with an earlier clustering, the baseline."""
