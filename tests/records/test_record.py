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
