"""The maps between the clicks of time tags."""
