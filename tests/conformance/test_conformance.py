"""Every kind of model, through every operation, against the oracles.

Each pair runs plainly, and under `jit`, `vmap` and `grad`: all at once, or for `log_likelihood`
one by one. Compiling is slow, so only the cells in `IN_CI` run by default, and the others are
`thorough`. `-m "" -k "kets_66 and filter"` selects by kind and operation.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less

import qhtjax as qht
from tests.conformance import oracles
from tests.conformance.cells import IN_CI, NOT_YET
from tests.conformance.kinds import KINDS
from tests.conformance.operations import MEMBERS, OPERATIONS, OTHER, RIVAL, Case
from tests.conformance.sampling import SAMPLED, contract, trajectories

_EVERY_MODEL = ["filter", "log_likelihood", "stream", "trajectories"]
_EVERY_MODEL += ["simulate", "expectation", "errors"]
_KEYS = 16  # over which a sampled derivative is repeated for its error bar
_SIGMAS = 5  # a right entry fails with the chance 6e-7, or 2e-4 if the error bar is from the keys


@functools.cache
def case_of(kind):
    return Case(KINDS[kind])


def cells(operations):
    for name, kind in KINDS.items():
        chosen = [(*cell.split(":"), "plain")[:2] for cell in IN_CI[name].split()]
        has = _EVERY_MODEL * (not kind.only) + kind.has.split()
        has += ["simulate_tags"] * ("tags" in has)
        whole = [(x, mode) for x in has for mode in ["plain", *_traced(name, x)]]
        for operation, mode in dict.fromkeys(whole + chosen):
            if operation in operations:
                marks = [pytest.mark.thorough] * ((operation, mode) not in chosen)
                marks += [
                    pytest.mark.xfail(reason=reason, strict=True)
                    for failing, where, modes, reason in NOT_YET
                    if failing == name and operation in where.split() and mode in modes
                ]
                yield pytest.param(name, operation, mode, marks=marks)


def _traced(name, operation):
    if operation == "log_likelihood":
        return ["jit", "vmap", "grad"]
    no_gradient = operation in ("trajectories", "simulate_tags")
    no_gradient |= operation == "simulate" and "pathwise" not in KINDS[name].has
    no_gradient |= operation == "errors" and "slow_gradient" in KINDS[name].has
    return ["jit-vmap" if no_gradient else "jit-vmap-grad"]


def transformed(function, mode, objective):
    """`function(parameters, *rest)` under `mode`.

    It becomes a function of the rest, which lists (parameters, result, gradient of `objective`).
    """

    def with_gradient(parameters, *rest):
        def both(parameters):
            result = function(parameters, *rest)
            return objective(result), jax.lax.stop_gradient(result)

        if "grad" not in mode:
            return function(parameters, *rest), None
        return jax.grad(both, has_aux=True)(parameters)[::-1]

    def batched(points, *rest):
        return jax.vmap(lambda point: with_gradient(point, *rest))(points)

    inner = batched if "vmap" in mode else with_gradient
    inner = jax.jit(inner) if "jit" in mode else inner

    def run(*rest):
        if "vmap" not in mode:
            point = RIVAL if mode == "plain" else jnp.array(RIVAL)
            return [(RIVAL, *jax.device_get(inner(point, *rest)))]
        found = jax.device_get(inner(jnp.array([OTHER, RIVAL]), *rest))
        return [
            (x, *jax.tree.map(lambda y, k=k: y[k], found)) for k, x in enumerate([OTHER, RIVAL])
        ]

    return run


def differences(function, point, step):
    def moved(change):
        return function(tuple((np.array(point) + change).tolist()))

    return np.stack([moved(x) - moved(-x) for x in step * np.eye(2)], -1) / (2 * step)


def assert_close(found, expected, tolerance, name):
    """The tolerance is absolute up to 1, and relative to the largest entry beyond."""
    assert found.dtype in (np.float32, np.complex64) and found.shape == expected.shape, name
    scale = max(1, abs(expected).max())
    assert_allclose(found, expected, 0, tolerance * scale, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("kind, operation, mode", list(cells(OPERATIONS)))
def test_on_a_record(kind, operation, mode):
    case, (run, expect, error) = case_of(kind), OPERATIONS[operation]
    tolerance = case.tolerance(case.data()) + error(case)

    def answer(point):
        members = [expect(case, case.oracle(point), k) for k in range(MEMBERS)]
        return {name: np.stack([x[name] for x in members]) for name in members[0]}

    def objective(result):
        """Of the size of one entry, and with the error of one."""
        return sum(contract(x) / x.size**0.5 for x in result.values()) / len(result) ** 0.5

    function = transformed(lambda point: run(case, case.kind.model(point)), mode, objective)
    for point, found, gradient in function():
        expected = answer(point)
        assert found.keys() == expected.keys()
        for name in expected:
            assert_close(found[name], expected[name], tolerance, name)
        if gradient is not None:
            # The leading error is a product of three operators, each linear in a parameter.
            slopes = differences(lambda x: objective(answer(x)), point, 1e-4)
            assert_close(gradient, slopes, 3 * tolerance, "gradient")


def assert_agree(value, error, samples, bias, name):
    """Within `_SIGMAS` standard errors of the difference, plus the `bias` of the scheme."""
    expected, spread = samples.mean(0), np.hypot(error, samples.std(0) / len(samples) ** 0.5)
    scale = max(1, abs(expected).max())
    assert np.isfinite(value).all() and np.shape(value) == expected.shape, name
    assert_array_less(spread, 0.05 * scale, err_msg=f"{name} is too noisy to show a fault")
    assert_array_less(abs(value - expected), _SIGMAS * spread + bias * scale, err_msg=name)


@pytest.mark.parametrize("kind, operation, mode", list(cells(SAMPLED)))
def test_sampling(kind, operation, mode):
    case, sampled = case_of(kind), SAMPLED[operation]
    names = [x for x in sampled.expect(case, RIVAL) if sampled.differentiable(case, x)]

    def objective(result):
        return sum(contract(result[x][0]) for x in names)

    def objective_samples(point):
        samples = sampled.expect(case, point)
        return sum(
            x if x.ndim == 1 else np.array([contract(x[0])]) for x in map(samples.get, names)
        )

    def sample(point, key):
        count = max(trajectories(case) // 8, 512) if "grad" in mode else trajectories(case)
        options = {"key": key, "duration": case.dt * case.bins, "trajectories": count}
        return sampled.run(case, case.kind.model(point), options)

    function = transformed(sample, mode, objective)
    runs = [function(jax.random.key(k)) for k in range(_KEYS if "grad" in mode else 1)]
    for index, (point, found, _) in enumerate(runs[0]):
        for name, samples in sampled.expect(case, point).items():
            assert_agree(*found[name], samples, case.kind.tolerance, name)
        if "grad" in mode:
            gradients = np.array([run[index][2] for run in runs])
            error = gradients.std(0, ddof=1) / _KEYS**0.5
            slopes = differences(objective_samples, point, sampled.step)
            bias = 3 * case.kind.tolerance + sampled.bias
            assert_agree(gradients.mean(0), error, slopes, bias, "gradient")


def _draws(case, model):
    options = {"dt": case.dt, "duration": case.dt * case.bins, "trajectories": 4}
    run = qht.simulate(model, key=jax.random.key(0), save_every=None, **options)
    return run.record, case.view(run.final_state)


@pytest.mark.parametrize("kind, operation, mode", list(cells(["trajectories"])))
def test_a_trajectory_is_the_filter_of_its_record_however_it_is_called(kind, operation, mode):
    case = case_of(kind)
    function = transformed(lambda point: _draws(case, case.kind.model(point)), mode, None)
    for point, (record, states), _ in function():
        fields = [getattr(record, name) for name in ("increments", "counts", "outcomes")]
        fields = [np.zeros((4, case.bins, 0), int) if x is None else x for x in fields]
        gaps = np.zeros(case.bins, bool)
        records = [oracles.Data(case.dt, *each, gaps) for each in zip(*fields, strict=True)]
        expected = np.array([case.oracle(point).filter(data)[1][-1] for data in records])
        assert_close(states, expected, case.tolerance(records), "state")
    plain = _draws(case, case.kind.model(RIVAL))[0]
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-5), record, plain)
