"""Filters for records with gaps, and for batches whose members end at different times."""
