"""The linear sketch: an insertion adds to its tables, and a deletion subtracts from them."""
