"""Ready pairs of hypotheses `(h0, h1)`, built from public names only."""

from qhtjax.scenarios.emitter import blinking_emitter
from qhtjax.scenarios.force import force_detection
from qhtjax.scenarios.rabi import rabi_frequency

__all__ = ["blinking_emitter", "force_detection", "rabi_frequency"]
