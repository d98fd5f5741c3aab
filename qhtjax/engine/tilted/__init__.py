"""Weighted records that reach rare values of ln Λ, for any pair of steppers."""
