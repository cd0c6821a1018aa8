"""Solvers for weighted k-median and k-means, in Euclidean space or on the unit sphere."""
