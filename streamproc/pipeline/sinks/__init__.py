"""Stage 7: publish clusterings, answers, rejects and labels."""
