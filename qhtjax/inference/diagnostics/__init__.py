"""Whether a model fits a record."""
