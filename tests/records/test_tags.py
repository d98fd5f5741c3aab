"""Time tags keep their ticks, and are cut, moved and binned as plain integers would be."""

import jax
import numpy as np
import pytest

import qhtjax as qht

HOURS = 3 * 3600 * 10**12  # in picoseconds


def pair(**options):
    return qht.TimeTags(times=[0.1, 0.3, 0.35, 0.8], channels=[0, 0, 1, 1], duration=1, **options)


def test_picoseconds_over_hours_pass_through_jit(float32):
    ticks = [HOURS - 1, 0, HOURS - 2, 2**30]
    tags = qht.TimeTags(times=ticks, channels=[0, 1, 2, 3], duration=10800, resolution=1e-12)
    passed = jax.jit(lambda same: same)(tags)
    assert passed.ticks.tolist() == sorted(ticks)
    assert passed.channels.tolist() == [1, 3, 2, 0]
    seconds = np.array([10799.999999999998, 3600.000000000001])
    assert qht.TimeTags(times=seconds, channels=0, duration=10800).times.tolist() == sorted(seconds)


def test_a_batch_may_have_unequal_numbers_of_clicks():
    tags = qht.TimeTags(times=[[0.5, 0.2], [], [0.9]], channels=[[0, 1], [], [1]], duration=1)
    assert (tags.batch_shape, tags.clicks.tolist(), tags.counters) == ((3,), [2, 0, 1], 2)
    assert tags[2].times.tolist() == [0.9]
    assert tags[1:].channels.tolist() == [[-1], [1]]
    assert tags.bin(0.5).counts.sum(1).tolist() == [[1, 1], [0, 0], [0, 1]]


def test_bins_are_those_of_integer_division():
    rng = np.random.default_rng(0)
    ticks, channels = rng.integers(0, 10**4, 3000) * 100, rng.integers(0, 2, 3000)
    tags = qht.TimeTags(times=ticks, channels=channels, duration=1e-6, resolution=1e-12, start=2)
    record = tags.bin(3e-9)  # the last third of a bin is left out
    expected = [np.bincount(ticks[channels == k] // 3000, minlength=334)[:333] for k in (0, 1)]
    np.testing.assert_array_equal(record.counts.T, expected)
    assert (record.dt, record.start) == (3e-9, 2)


def test_windows_share_out_the_clicks_and_carry_dead_time():
    tags = pair(dead_time=0.2)
    early, late = tags.window(0, 0.35), tags.window(0.35)
    assert (early.times.tolist(), early.duration) == ([0.1, 0.3], 0.35)
    np.testing.assert_allclose([late.start, *late.times], [0.35, 0.35, 0.8], rtol=1e-15)
    assert late.earlier.whole[0] * late.resolution == pytest.approx(-0.05)


def test_channels_are_selected_merged_and_delayed():
    tags = pair(dead_time=[0.2, 0.1])
    swapped = tags.select([1, 0])
    assert (swapped.channels.tolist(), swapped.dead_time) == ([1, 1, 0, 0], (0.1, 0.2))
    assert tags.select(1).times.tolist() == [0.35, 0.8]
    assert (pair().merge().counters, pair().merge().clicks) == (1, 4)
    np.testing.assert_allclose(tags.shortest_gaps(), [0.2, 0.45])

    moved = tags.correct_delays([0, 0.4])  # the click at 0.35 now comes before the start
    np.testing.assert_allclose([*moved.times, moved.duration], [0.1, 0.3, 0.4, 0.6])
    assert moved.earlier.whole[1] * moved.resolution == pytest.approx(-0.05)
    advanced = tags.correct_delays([-0.2, 0])
    np.testing.assert_allclose([advanced.start, *advanced.times], [0.2, 0.3, 0.35, 0.5, 0.8])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": [0.1, 1.5]}, "must lie between 0 and 1"),
        ({"times": [-0.1, np.inf]}, "must lie between"),
        ({"times": [0.1, np.nan]}, "NaN"),
        ({"times": 0.1}, "shape"),
        ({"channels": [0, 0.5]}, "whole numbers"),
        ({"channels": [0, 1, 1]}, "shape"),
        ({"channels": [0, 2], "counters": 2}, "from 3 up"),
        ({"resolution": 1e-3}, "whole ticks"),
        ({"resolution": 1e-30}, "2⁶⁰"),
        ({"duration": 0}, "positive"),
        ({"dead_time": -1}, "at least 0"),
        ({"dead_time": [1, 2]}, "one for each of 1"),
        ({"dead_time": 0.25}, "shortest gap seen is 0.2"),
        ({"dead_time": 0.15, "earlier": [-0.01]}, "shortest gap seen is 0.11"),
        ({"earlier": [0.05]}, "before `start`"),
    ],
)
def test_bad_tags_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        qht.TimeTags(**{"times": [0.1, 0.3], "channels": 0, "duration": 1} | changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tags: tags.merge(), "no dead time of their own"),
        (lambda tags: tags.select([0, 2]), "from 0 to 1"),
        (lambda tags: tags.window(2, 3), "Nothing is left"),
        (lambda tags: tags.correct_delays([0, 23.9]), "unit of time"),
        (lambda tags: tags.bin(1e-12), "at most"),
        (lambda tags: tags.bin(2), "at least 1"),
        (jax.jit(lambda tags: tags.bin(0.5)), "outside `jit`"),
    ],
)
def test_bad_changes_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        change(pair(dead_time=0.1))
