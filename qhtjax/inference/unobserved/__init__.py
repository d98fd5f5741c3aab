"""True states: those that a model's detectors would leave, together with ones that nobody reads."""
