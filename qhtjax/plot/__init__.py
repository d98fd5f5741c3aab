"""Pictures of results. They need Matplotlib, which the `plot` extra installs."""

from qhtjax.plot.errors import error_probabilities, errors_over_time, roc_curve

__all__ = ["error_probabilities", "errors_over_time", "roc_curve"]
