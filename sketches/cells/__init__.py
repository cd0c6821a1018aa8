"""Two published dynamic coresets, decoded from the same linear tables of grid cells."""
