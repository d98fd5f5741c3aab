import json

import numpy as np
import pytest

from qhtjax.cli import checking, main, reading

SOURCES = """
import qhtjax as qht
def hypotheses(rate=2.0):
    return [qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[x]) for x in (1.0, rate)]
"""


@pytest.fixture
def decide(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "steady.py").write_text(SOURCES)

    def decide(counts, *options):
        np.save("counts.npy", counts)
        assert main(["decide", "steady.py", "counts.npy", "--dt=0.1", *options]) == 0
        return capsys.readouterr().out

    return decide


def counts(rate, shape=1024):
    return np.minimum(np.random.default_rng(0).poisson(rate / 10, shape), 4)


@pytest.mark.slow
def test_a_ratio_between_two_wrong_models_is_not_shown_as_evidence(decide):
    out = decide(counts(2))
    assert "fit        h1 fits the record" in out and "unreliable" not in out
    out = decide(counts(5))
    assert "h1 1 (unreliable" in out and "h1 DOES NOT FIT" in out and "counter 0, rate" in out
    fit = json.loads(decide(counts(5), "--json"))["fit"]
    (rate,) = (check["value"] for check in fit["checks"] if check["name"] == "rate")
    assert (fit["fits"], fit["part"], fit["size"]) == (False, None, 1024)
    assert rate == pytest.approx(2.5, abs=0.45)  # 4σ


@pytest.mark.thorough
def test_large_records_say_which_part_was_checked(decide, monkeypatch, tmp_path):
    monkeypatch.setattr(checking, "MOST_CHECKED", 1024)
    assert "h0 fits the first 1,024 bins" in decide(counts(1, 3000))
    batch = decide(counts(1, (3, 4, 256, 1)), "--plot=batch.png")
    assert "fits the first 4 trials" in batch and (tmp_path / "batch.png").stat().st_size > 10_000
    assert "1,024 bins of the first trial" in decide(counts(1, (2, 3000, 1)))

    unknown = "--json", "--unknown", "rate", "1.9", "2.1"
    whole = json.loads(decide(counts(2, 3000), *unknown))
    monkeypatch.setattr(reading, "STREAMED_FROM", 1000)
    monkeypatch.setattr("qhtjax.records.files.reading._PIECE", 1000)
    pieces = json.loads(decide(counts(2, 3000), *unknown, "--plot=start.png"))
    assert (pieces["bins"], pieces["fit"]["part"]) == (3000, "the first 1,000 bins")
    assert pieces["log_likelihood_ratio"] == pytest.approx(whole["log_likelihood_ratio"])
    within = (x["composite"]["h1"]["posterior"] for x in (pieces, whole))
    np.testing.assert_allclose(*within)
