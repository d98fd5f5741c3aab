"""Hypotheses: the model interface, detectors, and each kind of model."""
