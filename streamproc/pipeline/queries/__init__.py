"""Stage 6: solve scheduled clusterings and queries."""
