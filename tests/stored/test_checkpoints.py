"""Stored runs go on to the right errors, whatever this release's rounding and chunks."""

import shutil

import equinox as eqx
import numpy as np
import pytest
import scipy.integrate
from scipy.special import ndtr

import qhtjax as qht
from tests.stored.cases import BINS, DT, HERE, RUNS, cavity, level, probed

pytestmark = [
    pytest.mark.usefixtures("defaults"),
    pytest.mark.filterwarnings("ignore:The checkpoint .* is of version 1"),
]
FILES = [f"{x.parent.name}/{x.stem}" for x in sorted(HERE.glob("checkpoints-*/*.qht"))]


@pytest.fixture
def copy(tmp_path):
    return lambda file: shutil.copyfile(HERE / f"{file}.qht", tmp_path / "run.qht")


def exact_errors(run, threshold):
    """ln Λ is normal, with the variance d² and the mean ∓d²/2."""
    means = [scipy.integrate.quad(run.difference, k * DT, k * DT + DT)[0] / DT for k in range(BINS)]
    d = np.sqrt(DT * np.square(means).sum())
    return ndtr(-d / 2 - threshold / d), ndtr(-d / 2 + threshold / d)


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_a_run_goes_on_from_its_stored_work(file, copy):
    run, path = RUNS[file.split("/")[1]], copy(file)
    found = run.resume(path)
    expected = exact_errors(run, float(found.log_threshold))
    for estimate, exact in zip((found.false_alarm, found.miss), expected, strict=True):
        assert abs(estimate.value - exact) < 4 * estimate.standard_error < exact
    if run.chunks is None:
        assert path.read_bytes() == (HERE / f"{file}.qht").read_bytes()
    assert eqx.tree_equal(run.resume(path), found)

    # Only a run that uses the stored work can show a change to it.
    content = qht.load(copy(file))
    if "sampler" in run.options:
        sides = content["stages"][-1]["leaves"][4]  # [population, time, hypothesis, side]
        change = np.exp(sides[:, -1, 0, 1]).sum() / 32
        sides[:, -1, 0, 1] += np.log(2)
    else:
        content["stages"][0]["leaves"][1][0, -1] += 100  # false alarms at the last time
        change = 100 / run.options["trajectories"]
    qht.save(path, content, overwrite=True)
    more = run.resume(path).false_alarm.value - found.false_alarm.value
    assert float(more) == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize("file", FILES)
def test_other_options_are_refused(file, copy):
    with pytest.raises(ValueError, match="another .*`duration`"):
        RUNS[file.split("/")[1]].resume(copy(file), duration=1)


OTHERS = {
    "direct-finished": lambda: (level(0.25), level(1.5)),
    "direct-cavity": lambda: (cavity(0.25), cavity(1.5, efficiency=0.9)),
    "direct-function": lambda: (probed(lambda t: 0 * t), probed(lambda t: 1.5 * t)),
    "tilted-finished": lambda: (level(1), level(5.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("file", [x for x in FILES if x.split("/")[1] in OTHERS])
def test_other_models_are_refused(file, copy):
    name, path = file.split("/")[1], copy(file)
    with pytest.raises(ValueError, match="another `h|do not reproduce"):
        RUNS[name].resume(path, OTHERS[name]())
    assert path.read_bytes() == (HERE / f"{file}.qht").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["direct-cavity", "tilted-finished"])
def test_version_1_goes_on_once_models_print_differently(name, copy):
    path = copy(f"checkpoints-1/{name}")
    expected, content = RUNS[name].resume(path), qht.load(copy(f"checkpoints-1/{name}"))
    content["settings"] |= {"h0": "0", "h1": "1"}
    qht.save(path, content, overwrite=True)
    with pytest.warns(UserWarning, match="within sampling error"):
        assert eqx.tree_equal(RUNS[name].resume(path), expected)
