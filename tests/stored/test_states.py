"""Stored streams go on, and stored models and results hold all that they did."""

import io
import json
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import qhtjax as qht
from tests.stored import cases
from tests.stored.cases import BINS, DT, HERE
from tests.support import exact_filter

pytestmark = pytest.mark.usefixtures("defaults")


def files(pattern):
    paths = sorted(HERE.glob(f"{pattern}.qht"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.stem}")


def populations(state):
    return np.diagonal(state, axis1=1, axis2=2).real if state.ndim == 3 else state


@pytest.mark.slow
@files("streams-*/rescaled-*")
def test_a_stream_brings_back_levels_that_underflowed(path):
    """Each level has a constant signal, so the whole record has a closed form."""
    (pieces, first, second), stored = cases.halves(path.stem), qht.load(path)
    assert populations(stored.state).min() < 1e-15
    found = pieces.update(stored, second)
    levels = stored.state.shape[-1]
    signals = np.linspace(-10, 10, levels) * (1 if levels > 2 else -1)
    total = np.asarray(first.increments.sum((1, 2)) + second.increments.sum((1, 2)))
    logs = np.outer(total, signals) - signals**2 * DT * BINS / 2 - np.log(levels)
    # Terms of up to 200 nats in float32.
    assert_allclose(found.log_likelihood, logsumexp(logs, 1), atol=1e-3)
    assert_allclose(populations(found.state), softmax(logs, 1), rtol=1e-3, atol=1e-7)


@pytest.mark.slow
@files("streams-*/*")
def test_a_stream_goes_on_as_an_unbroken_one(path):
    if path.stem == "sequential":
        (pieces, first, second), show = cases.sequential(), lambda x: x.decision
        assert not qht.load(path).decision.decided.any()
    else:
        pieces, first, second = cases.halves(path.stem)

        def show(x):  # kets have a free phase
            state = x.state[..., None] * x.state[:, None].conj() if path.stem == "kets" else x.state
            return state, x.log_likelihood, x.bins, x.status, x.lengths

    found = show(pieces.update(qht.load(path), second))
    expected = show(pieces.update(pieces.update(pieces.init(), first), second))
    # The stored half keeps the error of its release's step, which is of the order of dt².
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=DT**2, equal_nan=False), found, expected)


@pytest.mark.slow
@files("sparse-*/*")
def test_a_sparse_model_filters_as_its_matrices_do(path):
    record = qht.Record(dt=DT, counts=[1, 0])
    found, given = qht.filter(qht.load(path), record), cases.sparse_model(path.stem, np.asarray)
    dense = qht.QuantumModel(
        hamiltonian=sum(term.coefficient * term.operator for term in given.hamiltonian.terms),
        initial=given.initial,
        detectors=given.detectors,
        dissipators=given.dissipators,
    )
    log_likelihood, state = exact_filter(dense, record)
    assert_allclose(found.log_likelihood, log_likelihood, atol=2e-5)  # counts are exact
    assert_allclose(found.final_state, state, atol=2e-5)


def assert_holds(value, node, archive):
    """Each public field in the file's `node` is found under its name, bit for bit."""
    kind = node["type"]
    if kind == "array":
        assert_array_equal(value, np.load(io.BytesIO(archive.read(f"{node['index']}.npy"))))
        assert value.dtype == node["dtype"]
    elif "value" in node:
        assert str(value) == node["value"]
    elif kind.startswith("qhtjax."):
        if public := getattr(qht, kind.removeprefix("qhtjax."), None):
            assert isinstance(value, public)
        for name, child in (node["children"] | node["static"]).items():
            if not name.startswith("_"):
                assert_holds(getattr(value, name), child, archive)
    else:
        parts = () if value is None else value.values() if kind == "dict" else value
        for part, child in zip(parts, node["children"].values(), strict=True):
            assert_holds(part, child, archive)


@files("results-*/*")
def test_results_open_whole(path):
    with zipfile.ZipFile(path) as archive:
        assert_holds(qht.load(path), json.loads(archive.read("tree.json"))["tree"], archive)


def test_stored_results_still_work():
    simulated, tagged, *_, smoothed, _, _ = qht.load(HERE / "results-1/filtering.qht")
    assert simulated.record.window(1, 3).bins == 2 and tagged.record.bin(1.0).counts.sum() > 0
    assert_allclose(smoothed.expected_cost(), smoothed.true_purity - smoothed.purity, atol=1e-6)

    decision, errors, *_ = qht.load(HERE / "results-1/deciding.qht")
    assert_array_equal(decision.hypothesis, decision.log_likelihood_ratio >= 0)
    assert qht.neyman_pearson_threshold(errors, false_alarm=0.2) == 1

    fit, _, diagnosis, *_, readout = qht.load(HERE / "results-1/fitting.qht")
    assert f"{float(fit.parameters):.1f}" in str(fit) and diagnosis.fits
    shots, labels = cases.shots()
    assert (readout.classify(shots) != labels).mean() < 0.015  # Φ(-√6) = 0.007, and 4σ


@files("results-*/status")
def test_a_stored_status_keeps_its_meaning(path):
    stored = qht.load(path)
    meanings = [qht.Status(int(code)) for code in stored["failed"].status]
    assert meanings == [qht.Status.OK, qht.Status.BAD_EFFICIENCY, qht.Status.BAD_RECORD]
    assert "efficiency" in meanings[1].message
    assert {name: qht.Status[name] for name in stored["codes"]} == stored["codes"]
