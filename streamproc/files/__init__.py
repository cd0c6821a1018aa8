"""Reading files of points, inferring settings from them, and clustering and labelling their rows."""
