"""Simulating and filtering records."""
