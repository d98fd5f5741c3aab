import numpy as np
import pytest

from qhtjax.operators import excited, ground, sigma_y, sigma_z

figure = pytest.importorskip("matplotlib.figure")
plot = pytest.importorskip("qhtjax.plot")


@pytest.fixture
def axes():
    return figure.Figure().subplots()


def test_a_state_is_drawn_at_its_bloch_components(axes):
    plot.bloch_states((np.eye(2) + 0.3 * sigma_y - 0.5 * sigma_z) / 2, axes, plane="yz")
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[0.3, -0.5]])


def test_probabilities_stand_on_the_circle(axes):
    plot.bloch_bars([excited, ground], [0.25, 0.75], axes, height=1)
    np.testing.assert_allclose(axes.lines[0].get_ydata()[[0, 1, 3, 4]], [1, 1.25, -1, -1.75])
    halves = np.pi * np.arange(8) / 8
    plot.bloch_density(np.c_[np.cos(halves), np.sin(halves)], np.ones(8) / 8, axes, height=np.pi)
    np.testing.assert_allclose(np.hypot(*axes.lines[1].get_data()), 1.5)


def test_an_ensemble_has_an_arrow_for_each_jump(axes):
    plot.bloch_ensemble([excited, ground], axes, rates=[[-2, 2], [0, 0]], labels=["e", "g"])
    assert len(axes.patches) == 2 and [text.get_text() for text in axes.texts] == ["e", "g"]


def test_bad_input(axes):
    with pytest.raises(ValueError, match="two of x, y and z"):
        plot.bloch_circle(axes, plane="xx")
    with pytest.raises(ValueError, match="a qubit's density matrices"):
        plot.bloch_states(np.eye(3), axes)
    with pytest.raises(ValueError, match="one probability for each"):
        plot.bloch_bars([excited, ground], [1], axes)
