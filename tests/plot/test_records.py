import types

import numpy as np
import pytest
from matplotlib.figure import Figure

import qhtjax as qht
from qhtjax import plot
from qhtjax.inference.diagnostics.result import Check


@pytest.fixture
def axes():
    return Figure().subplots()


def heights(collection):
    return np.concatenate([path.vertices for path in collection.get_paths()])


def test_millions_of_bins_keep_their_glitch_their_mean_and_their_gap(axes):
    increments, gaps = np.full(2_000_001, 0.5), np.zeros(2_000_001, bool)
    increments[1_234_567], gaps[100_000:200_000] = 40, True
    plot.record(qht.Record(dt=0.25, increments=increments, gaps=gaps, start=10), axes)
    points = heights(axes.collections[0])
    assert len(points) < 10_000
    assert points[points[:, 1].argmax()] == pytest.approx([10 + 1_234_567 / 4, 160], rel=0.003)
    values, edges, _ = axes.patches[0].get_data()
    assert np.nanmedian(values) == 2 and np.isnan(values).mean() == pytest.approx(0.05, abs=0.003)
    assert (edges[0], edges[-1]) == (10, 10 + 2_000_001 / 4)


@pytest.mark.parametrize("binned", [False, True])
def test_the_area_under_a_click_rate_is_the_number_of_clicks(axes, binned):
    times = np.random.default_rng(0).uniform(0, 7, 3000)
    tags = qht.TimeTags(times=times, channels=np.arange(3000) % 3 == 0, duration=7)
    plot.record(tags.bin(0.001) if binned else tags, axes, channel=1)
    values, edges, _ = axes.patches[0].get_data()
    assert values @ np.diff(edges) == pytest.approx(1000)
    with pytest.raises(ValueError, match="from 0 to 1"):
        plot.record(tags, axes, channel=2)


def saved(states, count):
    return types.SimpleNamespace(times=np.arange(count), states=states, expectations=None, status=0)


def test_fast_motion_shows_as_a_band_and_not_as_a_slow_wave(axes):
    phases = np.exp(2j * np.pi * np.arange(80_000) / 10.01)  # every 100th looks almost constant
    kets = np.stack([np.ones_like(phases), phases], 1) / np.sqrt(2)
    plot.states(saved(kets[:, :, None] * kets[:, None].conj(), len(kets)), axes)
    assert [line.get_label() for line in axes.lines] == ["x", "y", "z"]
    assert abs(axes.lines[1].get_ydata()).max() < 0.01
    assert abs(heights(axes.collections[1])[:, 1]).min() > 0.9


def test_a_hybrid_state_shows_its_hidden_process(axes):
    cells = np.random.default_rng(1).dirichlet(np.ones(9), 5)
    plot.states(saved(cells[..., None, None] * np.eye(2, dtype=complex) / 2, 5), axes)
    np.testing.assert_allclose(axes.collections[0].get_array(), cells.T)


def test_true_residuals_stay_within_their_bands():
    scores = np.random.default_rng(2).normal(size=(5, 20_000))
    scores[2, 3000:] = np.nan
    named, check = {"current 0": scores}, Check("current 0", "mean", 0, 0.5, "")
    diagnosis = qht.Diagnosis(0.5, 0.01, (check,), 83_000, "bins", named, named, {}, np.arange(2e4))
    in_time, spectrum, _ = plot.residuals(diagnosis).axes
    assert in_time.lines[0].get_ydata().std() == pytest.approx(1, abs=0.2)  # 4σ
    (high, _, low), (found, *_) = (patch.get_data() for patch in spectrum.patches)
    assert np.mean((found < low) | (found > high)) < 0.035  # 1% expected, and 4σ
