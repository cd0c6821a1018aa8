"""Inference of a stream's settings from an existing topic, for `streamproc init --topic`."""
