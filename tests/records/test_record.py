import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "needs `increments`"),
        ({"increments": [0.1, np.nan]}, "NaN"),
        ({"increments": [np.inf]}, "NaN"),
        ({"increments": [1e7]}, "unit noise"),
        ({"increments": [1j]}, "I and Q"),
        ({"increments": []}, "empty"),
        ({"increments": 0.3}, "shape"),
        ({"increments": [[0.1], [0.1, 0.2]]}, "rectangular"),
        ({"counts": [-1]}, "whole number"),
        ({"counts": [0.5]}, "whole number"),
        ({"counts": [0], "increments": [0.1, 0.2]}, "must agree"),
        ({"counts": [0], "dt": 0}, "positive"),
        ({"counts": [0], "dt": np.nan}, "finite"),
        ({"counts": [0], "dt": "1"}, "must be a number"),
        ({"increments": np.ma.masked_equal([1, 2], 2)}, "NaN"),
        ({"increments": [np.nan, 1], "gaps": [False, True]}, "NaN"),
        ({"increments": [np.inf, 1], "gaps": "nan"}, "infinity"),
        ({"counts": [0, 1], "gaps": [0, 1]}, "booleans"),
        ({"counts": [0, 1], "gaps": [True]}, "booleans"),
        ({"counts": [0, 1], "lengths": 3}, "from 0 to 2"),
    ],
)
def test_bad_records_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        qht.Record(**{"dt": 0.1} | arguments)


def test_one_nan_in_a_long_jax_record_is_found():
    with pytest.raises(ValueError, match="NaN"):
        qht.Record(dt=0.1, increments=jnp.zeros(200_000).at[70_000].set(np.nan))


def test_selecting_and_merging():
    record = qht.Record(dt=0.5, counts=np.arange(12).reshape(2, 6, 1), start=1.0)
    piece = record[1].window(2).rebin(2)
    assert (piece.dt, piece.start, piece.counts.tolist()) == (1.0, 2.0, [[17], [21]])
    with pytest.raises(ValueError, match="does not divide"):
        record.rebin(4)
    assert record.rebin(4, drop_remainder=True).counts.ravel().tolist() == [6, 30]


def test_gaps_and_lengths_follow_their_bins():
    holed = qht.Record(dt=1, increments=[1, np.nan, 3, 4, 5, 6], counts=[7] * 6, gaps="nan")
    short = qht.Record(dt=1, increments=[1, 2, 3], counts=[1] * 3)
    batch = qht.Record.stack([holed, short])
    assert batch.observed.sum(-1).tolist() == [5, 3] and batch.counts[0, 1, 0] == 0
    assert batch[1].is_whole and batch[1].bins == 3 and holed.window(2).is_whole
    assert batch.window(4).lengths.tolist() == [2, 0]
    coarse = batch.rebin(2, drop_remainder=True)
    assert coarse.increments[..., 0].tolist() == [[0, 7, 11], [3, 0, 0]]
    assert coarse.lengths.tolist() == [3, 1] and coarse.gaps[0].tolist() == [True, False, False]
    with pytest.raises(ValueError, match="all `lengths`"):
        batch.rebin(2)
    with pytest.raises(ValueError, match="same `dt`"):
        qht.Record.stack([holed, holed.rebin(2)])
