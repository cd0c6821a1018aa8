"""Stage 1: read batches of records from Kafka."""
