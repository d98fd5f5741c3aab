"""Training with models: labelled data, and saving what was learned."""
