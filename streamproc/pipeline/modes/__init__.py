"""Stage 4: apply changes to a shard, with one implementation for each mode."""
