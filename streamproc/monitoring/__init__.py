"""Metrics, logs and health checks of a worker."""
