"""Does an emitter blink, and is it a single one?"""

from typing import Any

from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.detectors import Counter
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import sigma_minus, sigma_plus
from qhtjax.scenarios.parameters import check_positive, check_rates, jump
from qhtjax.tracing import is_concrete


def blinking_emitter(
    *,
    steady_clicks: float = 0.38e6,
    bright_clicks: float = 1.4e6,
    dark_clicks: float = 0.03e6,
    to_dark: float = 0.15e6,
    to_bright: float = 0.05e6,
    split: float = 0.0,
) -> tuple[MarkovModel, MarkovModel]:
    """Photon counts from a steady source (h0) or from one that blinks (h1). Rates are per second.

    The blinking emitter's states are (bright, dark), and it starts in its steady state.

    Args:
        steady_clicks: The click rate under h0.
        bright_clicks: The click rate under h1 while bright.
        dark_clicks: The click rate under h1 while dark.
        to_dark: The rate of switching from bright to dark.
        to_bright: The rate of switching from dark to bright.
        split: The share of the clicks that goes to a second counter. At 0, there is only one.
    """
    check_rates(steady_clicks=steady_clicks, bright_clicks=bright_clicks, dark_clicks=dark_clicks)
    check_rates(to_dark=to_dark, to_bright=to_bright)
    if is_concrete(to_dark, to_bright) and to_dark + to_bright == 0:
        raise ValueError("`to_dark` and `to_bright` cannot both be 0: there is no steady state.")
    blinking = MarkovModel(
        rates=[[0.0, to_dark], [to_bright, 0.0]],
        initial=[rate / (to_bright + to_dark) for rate in (to_bright, to_dark)],
        click_rates=[_shared(rate, split) for rate in (bright_clicks, dark_clicks)],
    )
    return _steady(steady_clicks, split), blinking


def antibunching(
    *, clicks: float = 0.38e6, pump: float = 10e6, decay: float = 40e6, split: float = 0.0
) -> tuple[MarkovModel, QuantumModel]:
    """Photons from a Poisson source (h0) or from one two-level emitter (h1). Rates are per second.

    Both are equally bright. The emitter starts in its steady state, and its correlation function
    is `g²(t) = 1 - exp[-(pump + decay)·t]`.

    Args:
        clicks: The mean click rate of counters with no dead time, which sets their efficiency.
        pump: The rate at which the emitter is excited.
        decay: The rate at which it then emits a photon.
        split: The share of the clicks that goes to a second counter. At 0, there is only one.
    """
    check_rates(clicks=clicks)
    check_positive(pump=pump, decay=decay)
    excited = pump / (pump + decay)
    efficiency = clicks / (decay * excited)
    if is_concrete(efficiency) and efficiency > 1:
        raise ValueError(f"`clicks` cannot exceed the {decay * excited:g} photons that it emits.")
    single = QuantumModel(
        initial=[[excited, 0.0], [0.0, 1 - excited]],
        detectors=[
            Counter(jump(rate, sigma_minus, "decay"), efficiency=efficiency)
            for rate in _shared(decay, split)
        ],
        dissipators=[jump(pump, sigma_plus, "pump")],
    )
    return _steady(clicks, split), single


def _steady(clicks: float, split: float) -> MarkovModel:
    return MarkovModel(rates=[[0.0]], initial=[1.0], click_rates=[_shared(clicks, split)])


def _shared(rate: float, split: float) -> list[Any]:
    """`rate` for each counter behind a beam splitter."""
    if is_concrete(split) and not 0 <= split <= 1:
        raise ValueError(f"`split` is a share and must lie in [0, 1], not {split}.")
    return [rate] if is_concrete(split) and split == 0 else [rate * (1 - split), rate * split]
