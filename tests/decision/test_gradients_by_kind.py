"""Derivatives of sampled errors for Gaussian, diffusion, mixture and hybrid pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.special import ndtr

import qhtjax as qht
from tests.support import KEY, assert_mean, atom

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

KEYS, THRESHOLD = jax.random.split(KEY, 12), 0.2


def values(errors):
    return jnp.array([errors.false_alarm.value, errors.miss.value, errors.bayes_error.value])


def sampled(pair, point, key, trajectories=10_000, **options):
    options = {"dt": 0.1, "duration": 2, "save_every": 20, "roc_thresholds": [0.0]} | options
    return values(
        qht.error_probabilities(
            *pair(point), key=key, trajectories=trajectories, log_threshold=THRESHOLD, **options
        )
    )


def slopes(pair, point, mode=jax.jacfwd, **options):
    function = jax.jit(mode(lambda point, key: sampled(pair, point, key, **options)))
    found = np.array([function(point, key) for key in KEYS])
    assert found.std(0).max() < 0.04
    return found


def differences(function, point, step):
    steps = step * np.eye(len(point))
    return np.stack([function(point + x) - function(point - x) for x in steps], 1) / (2 * step)


def gaussian(point):
    """A signal of variance c² that relaxes at the rate 1, against a fainter one."""
    return [
        qht.GaussianModel(
            dynamics=-rate, process_noise=2, observation=c, initial_mean=0, initial_covariance=1
        )
        for rate, c in ((1.0, point[0]), (point[2], point[1]))
    ]


def diffusion(point):
    def model(rate, c):
        return qht.DiffusionModel(
            drift=lambda x: -rate * x,
            diffusion=2.0,
            observation=lambda x: c * x,
            initial=lambda x: jnp.exp(-(x**2) / 2),
            grid=qht.Axis(-7, 7, 48),
        )

    return model(1.0, point[0]), model(point[2], point[1])


@pytest.mark.parametrize(
    "pair, mode, options",
    [
        (gaussian, jax.jacrev, {}),
        (gaussian, jax.jacfwd, {"sampler": "tilted"}),
        (diffusion, jax.jacfwd, {"trajectories": 4000}),
    ],
)
def test_a_relaxing_signal_against_its_exact_errors(pair, mode, options):
    def exact(point):
        found = qht.exact_error_probabilities(*gaussian(point), duration=2, log_threshold=THRESHOLD)
        return np.array(values(found))

    point = np.array([0.4, 1.2, 1.0])
    found, expected = slopes(pair, point, mode, **options), differences(exact, point, 1e-2)
    assert_mean(found, expected, sigmas=4.5, bias=0.003)  # of the bins, the grid and the window


def test_a_mixture_of_two_signals_against_its_exact_errors():
    def pair(point):
        null, *parts = (
            qht.MarkovModel(rates=[[0]], initial=[1], signals=[x]) for x in (0.0, *point[:2])
        )
        return null, qht.MixtureModel(parts, weights=jnp.array([point[2], 1 - point[2]]))

    def exact(point):
        """The test decides for h0 while the integrated current lies between two roots."""
        signals, weights = point[:2], np.array([point[2], 1 - point[2]])

        def excess(y):
            return weights @ np.exp(signals * y - signals**2) - np.exp(THRESHOLD)

        roots = np.array([scipy.optimize.brentq(excess, 0, end) for end in (-20, 20)])
        inside = [np.diff(ndtr((roots - 2 * x) / 2**0.5))[0] for x in (0, *signals)]
        alarm, miss, prior = 1 - inside[0], weights @ inside[1:], jax.nn.sigmoid(THRESHOLD)
        return np.array([alarm, miss, prior * alarm + (1 - prior) * miss])

    point = np.array([1.0, -1.5, 0.3])
    found, expected = slopes(pair, point, jax.jacrev, dt=0.5), differences(exact, point, 1e-4)
    assert_mean(found, expected, sigmas=4.5, bias=0.002)  # of the window


def test_a_switching_atom_against_differences_with_common_noise():
    def pair(point):
        hidden = qht.MarkovModel(rates=[[0, point[1]], [0.5, 0]], initial=[0.5, 0.5])
        return atom(0.5), qht.HybridModel(hidden=hidden, system=[atom(0.0), atom(point[0])])

    point, plain = np.array([2.0, 0.7]), jax.jit(lambda x, key: sampled(pair, x, key, 50_000))
    found = slopes(pair, point)
    expected = np.array([differences(lambda x, key=key: plain(x, key), point, 0.1) for key in KEYS])
    assert_mean(found - expected, 0, sigmas=4.5, bias=0.002)  # of the window and the differences
