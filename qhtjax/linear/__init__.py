"""Sparse linear algebra on many trajectories at once. Nothing here knows any physics."""
