"""One sketch for each value of a key, with updates, storage and solves that handle many keys at once."""
