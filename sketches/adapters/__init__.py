"""Adapters to other libraries' estimator interfaces: `sketches.adapters.sklearn` and `sketches.adapters.river`."""
