"""Does a single emitter blink?"""

from qhtjax.models.classical.markov import MarkovModel
from qhtjax.scenarios.parameters import check_rates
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
    if is_concrete(split) and not 0 <= split <= 1:
        raise ValueError(f"`split` is a share and must lie in [0, 1], not {split}.")
    shares = [1.0] if is_concrete(split) and split == 0 else [1 - split, split]

    def shared(*rates: float) -> list[list[float]]:
        return [[rate * share for share in shares] for rate in rates]

    steady = MarkovModel(rates=[[0.0]], initial=[1.0], click_rates=shared(steady_clicks))
    blinking = MarkovModel(
        rates=[[0.0, to_dark], [to_bright, 0.0]],
        initial=[rate / (to_bright + to_dark) for rate in (to_bright, to_dark)],
        click_rates=shared(bright_clicks, dark_clicks),
    )
    return steady, blinking
