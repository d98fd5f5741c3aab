"""The Zakai filter, against Kalman-Bucy filters and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import qhtjax as qht
from tests.support import KEY, approx, assert_mean, costly

RECORD = qht.Record(dt=0.02, increments=np.random.default_rng(0).normal(0.02, 0.02**0.5, 50))
BINNING = 3e-3  # the midpoint's error of about 1e-4 in a bin, at random over 50 bins


def twins(dynamics, noise, observation, grid):
    """A linear model from a standard normal state, on `grid` and in closed form."""
    dynamics, noise, observation = (np.array(x, float) for x in (dynamics, noise, observation))
    on_grid = qht.DiffusionModel(
        drift=lambda x: dynamics @ x,
        diffusion=noise,
        observation=lambda x: observation @ x,
        initial=lambda x: jnp.exp(-x @ x / 2),
        grid=grid,
    )
    exact = qht.GaussianModel(
        dynamics=dynamics,
        process_noise=noise,
        observation=observation[None],
        initial_mean=np.zeros(len(grid)),
        initial_covariance=np.eye(len(grid)),
    )
    return exact, on_grid


@pytest.mark.thorough
def test_fourth_order_in_one_dimension():
    """Against the same bins on a fine grid, so that the error of the bins cancels."""
    grids = [[qht.Axis(-7, 7, points)] for points in (36, 72, 1500)]
    pairs = [twins([[-1]], [[1]], [2], grid) for grid in grids]
    coarse, fine, finest = (qht.log_likelihood(on_grid, RECORD) for _, on_grid in pairs)
    assert abs(fine - finest) < abs(coarse - finest) / 10
    assert finest == approx(qht.log_likelihood(pairs[0][0], RECORD), abs=BINNING)


@pytest.mark.thorough
def test_coupled_noise_on_a_stretched_grid():
    grid = [qht.Axis(-6, 6, 56, stretch=1.5), qht.Axis(-6, 6, 48)]
    exact, on_grid = twins([[-1, 1], [-0.5, -1]], [[1, 0.6], [0.6, 1]], [1.5, 0.5], grid)
    found = qht.filter(on_grid, RECORD, observables=[lambda x: x[0], lambda x: x[0] * x[1]])
    expected = qht.filter(exact, RECORD, observables=[[1, 0], [[0, 1], [0, 0]]])
    assert found.log_likelihood == approx(expected.log_likelihood, abs=BINNING)
    np.testing.assert_allclose(found.expectations, expected.expectations, atol=2e-3)
    assert found.states.shape == (51, 56, 48) and found.states.min() >= 0
    np.testing.assert_allclose(found.states.sum((1, 2)), 1, atol=1e-12)


@pytest.mark.parametrize("points", [40, 501])
def test_a_phase_goes_round(points):
    """With nothing observed, ⟨exp(ix)⟩ turns at the drift and decays at half the diffusion."""
    model = qht.DiffusionModel(
        drift=3.0,
        diffusion=0.8,
        observation=0.0,
        initial=lambda x: jnp.exp(2 * jnp.cos(x)),
        grid=qht.Axis(0, 2 * np.pi, points, edges="periodic"),
    )
    cos, sin = qht.filter(model, RECORD, observables=[jnp.cos, jnp.sin]).expectations[-1]
    expected = scipy.special.i1(2) / scipy.special.i0(2) * np.exp(3j - 0.4)
    assert complex(cos, sin) == approx(expected, abs=1e-4)


def test_second_order_at_a_wall():
    """A particle that falls on a floor keeps its exponential density."""
    found = []
    for points in (36, 72):
        model = qht.DiffusionModel(
            drift=-1.0,
            diffusion=2.0,
            observation=0.0,
            initial=lambda x: jnp.exp(-x),
            grid=qht.Axis(0, 3, points, edges="reflecting"),
        )
        mean = qht.filter(model, RECORD, observables=[lambda x: x]).expectations[-1, 0]
        found.append(abs(mean - (1 - 3 / np.expm1(3))))
    assert found[1] < found[0] / 3.8 and found[1] < 3e-4


def wells(**changes):
    settings = {
        "drift": lambda x: x - x**3,
        "diffusion": 0.8,
        "observation": lambda x: x,
        "initial": lambda x: jnp.exp(-2 * x**2),
        "grid": qht.Axis(-3, 3, 48),
    }
    return qht.DiffusionModel(**settings | changes)


@pytest.mark.thorough
def test_draws_follow_the_likelihood():
    """E₀[Λ] = 1 within 4 standard errors, with a current and clicks."""
    h0, h1 = wells(click_rates=lambda x: x**2), wells(diffusion=1.2, click_rates=0.5)
    record = qht.simulate(h1, key=KEY, dt=0.05, duration=1, trajectories=8192).record
    assert_mean(np.exp(-qht.log_likelihood_ratio(h0, h1, record)), 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": qht.Axis(-1.5, 1.5, 48)}, "Widen the range"),
        (
            {"observation": lambda x: 2 * x, "diffusion": 1e-3, "drift": lambda x: -4 * x},
            "more `points`",
        ),
    ],
)
def test_a_poor_grid_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        qht.log_likelihood(wells(**changes), RECORD)


@pytest.mark.parametrize(
    "how",
    ["plain", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("steps", "hybrid", "draws"))],
)
def test_tails_that_a_record_lifts_must_be_resolved(how):
    """The signal steps by 18 deviations of the filter. Unchecked, 100 cells are 14 nats off."""
    model = twins([[-0.01]], [[0.02]], [3], [qht.Axis(-8, 8, 100)])[1]
    if how == "hybrid":
        hidden = qht.DiffusionModel(
            drift=lambda x: -0.01 * x,
            diffusion=0.02,
            initial=lambda x: jnp.exp(-(x**2) / 2),
            grid=qht.Axis(-8, 8, 100),
        )
        model = qht.HybridModel(
            hidden=hidden,
            system=lambda x: qht.QuantumModel(
                initial=[1], detectors=[qht.Homodyne(1.5 * x[None, None])]
            ),
        )

    def run(after):
        if how != "draws":
            record = qht.Record(dt=0.01, increments=np.repeat([-0.06, after / 100], 500))
            solver = qht.Splitting(substeps=2) if how == "steps" else None
            return qht.log_likelihood(model, record, solver=solver)
        truth = qht.MarkovModel(rates=[[0, 0.3], [0, 0]], initial=[1, 0], signals=[-6, after])
        return qht.error_probabilities(truth, model, key=KEY, dt=0.01, duration=10, trajectories=16)

    run(-6)
    with pytest.raises(ValueError, match="more `points`"):
        run(6)


def test_units_do_not_matter(float32):
    """Picometres and nanoseconds."""
    length, time = 1e-12, 1e-9
    small = qht.DiffusionModel(
        drift=lambda x: (x / length - (x / length) ** 3) * length / time,
        diffusion=0.8 * length**2 / time,
        observation=lambda x: x / length / time**0.5,
        initial=lambda x: jnp.exp(-2 * (x / length) ** 2),
        grid=qht.Axis(-3 * length, 3 * length, 48),
    )
    record = qht.Record(dt=RECORD.dt * time, increments=RECORD.increments * time**0.5)
    expected = qht.log_likelihood(wells(), RECORD)
    assert qht.log_likelihood(small, record) == approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("points", costly([48, 420], 1))
def test_gradients_through_the_users_functions(points):
    def log_likelihood(values):
        model = wells(
            drift=lambda x: values[0] * x - x**3, diffusion=values[1], grid=qht.Axis(-3, 3, points)
        )
        return qht.log_likelihood(model, RECORD, solver=qht.Splitting(taylor_steps=2))

    values = np.array([1.0, 0.8])
    steps = [log_likelihood(values + x) - log_likelihood(values - x) for x in 1e-5 * np.eye(2)]
    found = jax.jit(jax.grad(log_likelihood))(values)
    np.testing.assert_allclose(found, np.array(steps) / 2e-5, atol=1e-7)


@pytest.mark.slow
def test_a_coarse_bin_takes_substeps():
    """One bin tells x to within the distance that it diffuses. A single step is off by 0.2."""
    exact, on_grid = twins([[-1]], [[1]], [6], [qht.Axis(-6, 6, 100)])
    record = qht.simulate(exact, key=KEY, dt=0.2, duration=2).record
    assert abs(qht.log_likelihood_ratio(exact, on_grid, record)) < 0.05
    with pytest.raises(ValueError, match="too coarse"):
        qht.log_likelihood(on_grid, record, solver=qht.Splitting(substeps=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diffusion": lambda x: x}, "no negative eigenvalue"),
        ({"drift": lambda x: np.sin(x)}, "jax.numpy"),
        ({"drift": lambda t, x: x}, "of x alone"),
        ({"drift": lambda x: jnp.stack([x, x])}, "must give 1 number"),
        ({"drift": jnp.sqrt}, "NaN"),
        ({"click_rates": lambda x: x}, "at least 0"),
        ({"initial": lambda x: x}, "not a distribution"),
        ({"initial": 0.0}, "narrow Gaussian"),
        ({"grid": np.linspace(0, 1, 9)}, "qht.Axis"),
        ({"grid": [qht.Axis(0, 1, 1000)] * 3}, "the limit is"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        wells(**changes)
