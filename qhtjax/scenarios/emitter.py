"""Does a single emitter blink?"""

import numpy as np

from qhtjax.models.detectors import Counter
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import sigma_minus, sigma_plus
from qhtjax.scenarios.rates import jump
from qhtjax.tracing import is_concrete

_BRIGHT, _DARK = np.diag([1.0, 0.0]), np.diag([0.0, 1.0])


def blinking_emitter(
    *,
    steady_clicks: float = 0.38e6,
    bright_clicks: float = 1.4e6,
    dark_clicks: float = 0.03e6,
    to_dark: float = 0.15e6,
    to_bright: float = 0.05e6,
) -> tuple[QuantumModel, QuantumModel]:
    """Photon counts from a steady source (h0) or from one that blinks (h1). Rates are per second.

    The blinking emitter starts in its steady state.

    Args:
        steady_clicks: The click rate under h0.
        bright_clicks: The click rate under h1 while bright.
        dark_clicks: The click rate under h1 while dark.
        to_dark: The rate of switching from bright to dark.
        to_bright: The rate of switching from dark to bright.
    """
    switches = [jump(to_dark, sigma_minus, "to_dark"), jump(to_bright, sigma_plus, "to_bright")]
    if is_concrete(to_dark, to_bright) and to_dark + to_bright == 0:
        raise ValueError("`to_dark` and `to_bright` cannot both be 0: there is no steady state.")
    light = jump(bright_clicks, _BRIGHT, "bright_clicks") + jump(dark_clicks, _DARK, "dark_clicks")
    steady = QuantumModel(
        initial=[1.0], detectors=[Counter(jump(steady_clicks, np.eye(1), "steady_clicks"))]
    )
    blinking = QuantumModel(
        initial=(to_bright * _BRIGHT + to_dark * _DARK) / (to_bright + to_dark),
        detectors=[Counter(light)],
        dissipators=switches,
    )
    return steady, blinking
