"""Designing measurements."""
