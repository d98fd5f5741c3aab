import argparse

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht
from qhtjax.cli.reading import add_reading, read
from qhtjax.operators import ground, sigma_minus


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    parser.add_argument("record")
    parser.add_argument("--dt", type=float)
    add_reading(parser)

    def record(line, detector, **options):
        model = qht.QuantumModel(initial=ground, detectors=[detector(sigma_minus)])
        return read(parser.parse_args(line.split()), model, **options)

    return record


def test_codes_with_a_gain_and_an_offset(record, monkeypatch):
    np.savetxt("scope.csv", [[0, 816], [500, 16], [1000, -384]], delimiter=",")
    line = "scope.csv --time-column 0 --time-unit 1e-3 --values samples --gain 800 --offset 16"
    whole = record(line + " --noise-density 0.25", qht.Homodyne, pieces=True)
    assert_allclose(whole.increments[:, 0], [1, 0, -0.5])
    monkeypatch.setattr("qhtjax.cli.reading.STREAMED_FROM", 2)
    (piece,) = record(line, qht.Homodyne, pieces=True)
    assert_allclose(piece.increments, whole.increments / 2)
    with pytest.raises(ValueError, match="set --values"):
        list(record("scope.csv --dt 1 --columns 1", qht.Homodyne, pieces=True))


@pytest.mark.parametrize("values, scale", [("samples", 1), ("increments", 0.01)])
def test_a_reference_gives_unit_noise_on_rotated_axes(record, values, scale):
    """The raw noise is larger along Q than along I, so the rotation must turn it too."""
    noise = np.random.default_rng(0).normal(size=(2, 20_000, 2)) @ [10, 20j]
    np.save("dark.npy", scale * (7 - 2j + 3j * noise[0]))
    np.save("lit.npy", scale * (7 - 2j + 3j * (noise[1] + 5)))
    line = f"lit.npy --dt 0.01 --values {values} --reference dark.npy --iq-rotation {np.pi / 2}"
    found = record(line, qht.Heterodyne).increments
    # The standard errors are 0.1 for each mean and about 2% for each variance.
    assert_allclose(found.mean(0) / 0.01, [5, 0], atol=0.4)
    assert_allclose(np.cov(found.T) / 0.01, np.eye(2), atol=0.08)


def test_a_reference_is_rebinned_as_the_record_is(record):
    white = np.random.default_rng(0).normal(size=40_001)
    np.save("slow.npy", white[1:] + white[:-1])
    line = "slow.npy --dt 0.01 --values samples --reference slow.npy"
    with pytest.raises(ValueError, match="with --rebin"):
        record(line, qht.Homodyne)
    assert_allclose(record(line + " --rebin 20", qht.Homodyne).increments.var(ddof=1), 0.2)


def test_tags_are_delayed_merged_and_binned(record):
    qht.write_record("tags.npz", qht.TimeTags(times=[1, 2.5, 3.25], channels=[0, 1, 0], duration=5))
    line = "tags.npz --delays 0 1 --merge-channels"
    tags = record(line + " --dead-time 0.25", qht.Counter)
    assert (tags.times.tolist(), tags.dead_time, tags.duration) == ([1, 1.5, 3.25], (0.25,), 4)
    assert record(line + " --dt 2", qht.Counter).counts.tolist() == [[2], [1]]
    for more, message in ((" --dt 2 --dead-time 0.25", "Bins know no"), (" --gain 2", "time tags")):
        with pytest.raises(ValueError, match=message):
            record(line + more, qht.Counter)
    with pytest.raises(ValueError, match="--merge-channels"):
        record("tags.npz", qht.Counter)
