"""Stage 5: save and load checkpoints."""
