"""Composite hypotheses, as weighted mixtures of models."""
