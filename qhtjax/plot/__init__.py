"""Pictures of results. They need Matplotlib, which the `plot` extra installs."""

from qhtjax.plot.bloch import bloch_bars, bloch_circle, bloch_density, bloch_ensemble, bloch_states
from qhtjax.plot.bounds import bounds_over_time
from qhtjax.plot.decisions import confusion, stopping_times
from qhtjax.plot.diagnosis import residuals
from qhtjax.plot.errors import error_probabilities, errors_over_time, roc_curve
from qhtjax.plot.records import record, states
from qhtjax.plot.trials import evidence, log_likelihood_ratio, overview, trials

__all__ = [
    "bloch_bars",
    "bloch_circle",
    "bloch_density",
    "bloch_ensemble",
    "bloch_states",
    "bounds_over_time",
    "confusion",
    "error_probabilities",
    "errors_over_time",
    "evidence",
    "log_likelihood_ratio",
    "overview",
    "record",
    "residuals",
    "roc_curve",
    "states",
    "stopping_times",
    "trials",
]
