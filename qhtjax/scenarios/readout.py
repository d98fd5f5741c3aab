"""Which state was a qubit in, if it can decay while it is read out?"""

import numpy as np

from qhtjax.models.classical.markov import MarkovModel
from qhtjax.scenarios.parameters import check_positive, check_rates, jump

_DECAY = np.array([[0.0, 0.0], [1.0, 0.0]])  # from the second state to the first
_FIRST, _SECOND = np.eye(2)


def qubit_readout(*, strength: float = 18.0, decay: float = 1.0) -> tuple[MarkovModel, MarkovModel]:
    """A current from a qubit that starts in its ground state (h0) or its excited state (h1).

    Args:
        strength: r, for the signals -√r and +√r in unit noise.
        decay: The rate 1/T₁ at which the excited state decays.
    """
    check_rates(decay=decay)
    signals = jump(strength, _SECOND - _FIRST, "strength")
    h0, h1 = (
        MarkovModel(rates=decay * _DECAY, initial=state, signals=signals)
        for state in (_FIRST, _SECOND)
    )
    return h0, h1


def ion_readout(
    *, bright_clicks: float = 55_800.0, dark_clicks: float = 442.0, lifetime: float = 1.168
) -> tuple[MarkovModel, MarkovModel]:
    """Photon counts from an ion that starts bright (h0) or shelved in a dark state (h1).

    The defaults are those of a calcium ion (Myerson et al., arXiv:0802.1684), in seconds.

    Args:
        bright_clicks: The click rate while the ion is bright.
        dark_clicks: The click rate while it is dark.
        lifetime: The mean time after which the dark state decays to the bright one.
    """
    check_rates(bright_clicks=bright_clicks, dark_clicks=dark_clicks)
    check_positive(lifetime=lifetime)
    clicks = bright_clicks * _FIRST + dark_clicks * _SECOND
    h0, h1 = (
        MarkovModel(rates=_DECAY / lifetime, initial=state, click_rates=clicks)
        for state in (_FIRST, _SECOND)
    )
    return h0, h1
