"""Detectors whose settings a controller chooses from the record."""
