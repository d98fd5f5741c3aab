"""A sequence of quantum measurements, each with a few outcomes."""
