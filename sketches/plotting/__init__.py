"""Two-dimensional views of a clustering, for `Clustering.plot`, the command line and the live page."""
