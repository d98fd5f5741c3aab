import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import qhtjax as qht
from qhtjax.status import Status, enforce, flag
from tests.support import KEY

LBFGS = optax.lbfgs()


class Tuned(eqx.Module):
    gain: jax.Array
    order: int
    shape: object


@pytest.mark.parametrize("optimiser", [None, optax.sgd(0.2), LBFGS], ids=["adam", "sgd", "lbfgs"])
def test_any_pytree_moves_and_is_traced_once(optimiser):
    traces = []

    def objective(x):
        traces.append(None)
        module = x["module"]
        mismatch = module.shape(module.gain - 0.5).sum().astype(float) * module.order
        return abs(x["oscillator"] - (1 - 2j)) ** 2 + (x["phase"] - 0.7) ** 2 + mismatch

    start = {"oscillator": 0j, "phase": 0, "module": Tuned(jnp.ones(2, "float32"), 2, jnp.square)}
    best = qht.optimise(objective, start, optimiser=optimiser, steps=400)
    found = best.parameters
    np.testing.assert_allclose([found["oscillator"], found["phase"]], [1 - 2j, 0.7], atol=1e-3)
    np.testing.assert_allclose(found["module"].gain, 0.5, atol=1e-3)
    assert found["module"].gain.dtype == np.float32 and found["module"].order == 2
    assert len(traces) == 1 or (optimiser is LBFGS and len(traces) < 4)  # its line search's own
    assert best.value.value == best.history.min() or (
        optimiser is None and best.value.value < 1e-20
    )
    assert best.value.standard_error == 0
    assert not best.rejected.any() and not best.still_improving


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_neither_the_parameters_nor_the_objective_need_scaling(float32, unit):
    def objective(x):
        return -1e-25 * ((x["free"] / unit - 2) ** 2 + (x["bounded"] / unit - 3) ** 2)

    start, bounds = {"free": unit, "bounded": 0.0}, {"bounded": (0, 5 * unit)}
    found = qht.optimise(objective, start, bounds=bounds, maximise=True).parameters
    np.testing.assert_allclose([found["free"], found["bounded"]], [2 * unit, 3 * unit], rtol=1e-3)


def well(x):
    return -jnp.exp(-((x - 2) ** 2))


@pytest.mark.parametrize(
    ("objective", "start", "bounds", "best"),
    [
        (lambda x: well(x / 1e-3), 1e-3, None, 2e-3),
        (well, 1.0, (0, 1e6), 2),
        (lambda x: (x - 30) ** 2, 0.0, None, 30),
        (lambda x: jnp.exp(40 * (x - 1) ** 2), 0.0, None, 1),
    ],
    ids=["narrow", "wide bounds", "far", "steep"],
)
def test_an_exact_search_arrives_whatever_the_learning_rate(
    float32, objective, start, bounds, best
):
    result = qht.optimise(objective, start, bounds=bounds)
    assert result.parameters == pytest.approx(best, rel=2e-3) and not result.still_improving


@pytest.mark.parametrize(
    ("objective", "start", "options"),
    [
        (lambda x: -x, 0.0, {}),
        (lambda x: (x / 1e9 - 2) ** 2, 0.0, {}),
        (lambda x: well(x / 1e-3), 1e-3, {"optimiser": optax.adam(0.05)}),
        (lambda x, key: (x - 6 + jax.random.normal(key)) ** 2, 0.0, {"key": KEY}),
    ],
    ids=["endless", "faint", "overshot", "noisy"],
)
def test_a_search_that_falls_short_says_so(float32, objective, start, options):
    assert qht.optimise(objective, start, **options).still_improving


def test_a_noisy_search_takes_narrow_bounds_and_tiny_values(float32):
    def objective(x, key):
        return 1e-25 * (well(x / 1e-3) + 0.01 * jax.random.normal(key))

    result = qht.optimise(objective, jnp.array(1e-3), key=KEY, bounds=(1e-3, 9e-3))
    assert result.parameters == pytest.approx(2e-3, rel=0.01)
    # The spread of 32 samples is itself uncertain by 13%.
    assert 1e25 * result.value.standard_error == pytest.approx(0.01 / 32**0.5, rel=0.5)


def test_bounds_are_reached_exactly_and_can_be_left():
    def objective(x):
        return (x["a"] - 2) ** 2 + (x["b"] - 0.5) ** 2 + abs(x["c"] - (0.2 - 3j)) ** 2

    bounds = {"a": "unit", "b": "unit", "c": (-1, 1)}
    best = qht.optimise(objective, {"a": 0.5, "b": 1.0, "c": 0j}, bounds=bounds)
    a, b, c = best.parameters.values()
    assert a == 1 and c.imag == -1 and not best.still_improving
    np.testing.assert_allclose([b, c.real], [0.5, 0.2], atol=1e-3)


def test_the_result_is_judged_on_keys_that_the_search_never_saw():
    def luck(x, key):
        return x * jax.random.normal(key)

    # Huge steps put x on the bound that the last draw favoured, but every x has the mean 0.
    best = qht.optimise(
        luck, 0.5, key=KEY, bounds=(-1, 1), optimiser=optax.sgd(1e6), evaluations=400
    )
    assert abs(best.parameters) == 1 and len(set(abs(best.history))) == 200
    assert best.value.standard_error == pytest.approx(1 / 20, rel=0.15)
    assert abs(best.value.value) < 4 / 20 and not best.still_improving

    seen = []

    def noting(x, key):
        jax.debug.callback(
            lambda words: seen.append(tuple(words.tolist())), jax.random.key_data(key)
        )
        return x**2

    assert qht.optimise(noting, 5.0, key=KEY, steps=8, evaluations=4).still_improving
    jax.effects_barrier()
    assert len(set(seen)) == len(seen) == 12


@pytest.mark.parametrize(
    ("wall", "reason"),
    [
        (lambda x: jnp.where(x > 1, jnp.nan, 0), "not finite"),
        (lambda x: jnp.where(x > 1, -jnp.inf, 0), "not finite"),
        (lambda x: jnp.where(x > 1, -9, 0 * jnp.sqrt(1 - x)), "not finite"),  # the gradient alone
        (lambda x: jnp.where(x > 1, -1e200 * x, 0), "not finite"),  # Adam's second moment alone
        (lambda x: enforce(0 * x, flag(Status.BAD_EFFICIENCY, x > 1)), "`efficiency` must lie"),
    ],
)
def test_bad_steps_are_taken_back_and_reported(wall, reason):
    with pytest.warns(RuntimeWarning, match=f"of 60 steps were rejected.*{reason}") as caught:
        best = qht.optimise(lambda x: wall(x) - x, 0.5, optimiser=optax.adam(0.1), steps=60)
    assert caught[0].filename == __file__
    assert 0.999 < best.parameters <= 1 and best.value.value == -best.parameters
    assert best.rejected.any() and np.isfinite(best.history[~best.rejected]).all()


def test_a_result_that_fails_on_fresh_noise_is_kept_but_has_no_value():
    def objective(x, key):
        return x**2 + jnp.where(jax.random.uniform(key) < 0.02, jnp.nan, 0)

    with pytest.warns(RuntimeWarning, match="could not be evaluated"):
        best = qht.optimise(objective, 1.0, key=KEY, steps=2, evaluations=500)
    assert np.isnan(best.value.value) and best.parameters < 1


def test_a_flat_objective_is_reported():
    with pytest.warns(RuntimeWarning, match="gradient was 0 at every step"):
        qht.optimise(lambda x: x > 0, 1.0, steps=3)


@pytest.mark.parametrize(
    ("objective", "start", "options", "message"),
    [
        (jnp.log, -1.0, {}, "cannot leave `start`"),
        (jnp.sin, np.ones(2), {}, "one real number"),
        (jnp.sin, 1j, {}, "one real number"),
        (jnp.sin, np.nan, {}, "must be finite"),
        (jnp.sin, {}, {}, "one or more numbers"),
        (jnp.sin, 2.0, {"bounds": "unit"}, "outside its bounds"),
        (jnp.sin, 1.0, {"optimiser": optax.adam}, "one of Optax's"),
        (jnp.sin, 1.0, {"steps": 0}, "`steps`"),
        (jnp.sin, 1.0, {"key": 3}, "JAX key"),
    ],
)
def test_bad_input_is_refused(objective, start, options, message):
    with pytest.raises(ValueError, match=message):
        qht.optimise(objective, start, **options)
