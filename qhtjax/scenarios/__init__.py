"""Ready pairs of hypotheses `(h0, h1)`, built from public names only."""

from qhtjax.scenarios.dispersive import dispersive_readout
from qhtjax.scenarios.emitter import antibunching, blinking_emitter
from qhtjax.scenarios.force import force_detection
from qhtjax.scenarios.magnetometer import magnetometer
from qhtjax.scenarios.oscillator import energy_quantization, quadrature_equivalence
from qhtjax.scenarios.rabi import rabi_frequency
from qhtjax.scenarios.readout import ion_readout, qubit_readout

__all__ = [
    "antibunching",
    "blinking_emitter",
    "dispersive_readout",
    "energy_quantization",
    "force_detection",
    "ion_readout",
    "magnetometer",
    "quadrature_equivalence",
    "qubit_readout",
    "rabi_frequency",
]
