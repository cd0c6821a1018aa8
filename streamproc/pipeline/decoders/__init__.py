"""Stage 2: decode record values into batches of events."""
