"""Solvers for clustering weighted points under constraints."""
