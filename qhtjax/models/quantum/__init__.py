"""Quantum systems under continuous measurement."""
