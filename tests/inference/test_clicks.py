"""The click-to-click likelihood and filter, against closed forms and SciPy's exponential."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import qhtjax as qht
from qhtjax.inference.clicks.rescaling import rescale
from qhtjax.operators import sigma_minus, sigma_z
from tests.support import PLUS, approx, atom, density_matrix, random_model, superoperators

RATES, CLICKS = np.array([[0, 0.7], [0.4, 0]]), np.array([[3.0, 1.0], [0.2, 0.5]])


def chain(rates=RATES, clicks=CLICKS, initial=(0.3, 0.7)):
    return qht.MarkovModel(rates=rates, initial=list(initial), click_rates=clicks)


def random_tags(seed, clicks=12, duration=8.0):
    """Two counters, with dead times of 0.3 and 0.2 that often overlap."""
    rng, dead = np.random.default_rng(seed), [0.3, 0.2]
    each = [np.cumsum(wait + rng.exponential(0.7, clicks // 2)) for wait in dead]
    times, channels = np.concatenate(each), np.repeat([0, 1], clicks // 2)
    channels = np.where(times < duration, channels, -1)
    return qht.TimeTags(times=times, channels=channels, duration=duration, dead_time=dead)


def traced(model, tags):
    return jax.jit(lambda: qht.filter(model, tags, save_every=None))()


def brute_force(model, tags, until=None):
    """The log-likelihood and the state, with one exponential for each stretch of time."""
    if isinstance(model, qht.MarkovModel):
        whole = model.rates.T - np.diag(model.rates.sum(1))
        clicks, state, trace = [*map(np.diag, model.click_rates.T)], model.initial, np.sum
    else:
        (whole, _, clicks), state = superoperators(model), density_matrix(model.initial).ravel()

        def trace(state):
            return state[:: model.dimension + 1].sum().real

    until, waits = tags.duration if until is None else until, np.take(tags.dead_time, tags.channels)
    edges = np.unique(np.r_[0, tags.times, tags.times + waits, until].clip(max=until))
    total = 0.0
    for left, right in zip(edges, edges[1:], strict=False):
        dead = tags.channels[(tags.times <= left) & (left < tags.times + waits)]
        live = sum(click for k, click in enumerate(clicks) if k not in dead)
        state = scipy.linalg.expm((whole - live) * (right - left)) @ state
        for channel in tags.channels[tags.times == right]:
            state = clicks[channel] @ state
        state, total = state / trace(state), total + np.log(trace(state))
    return total, state


@pytest.mark.parametrize("model", [chain(), random_model(3, 2, "cc")], ids=["chain", "qubit"])
def test_the_filter_matches_brute_force(model):
    tags, times = random_tags(0), [5.0, 0.0, 1.3]
    result = qht.filter(model, tags)
    np.testing.assert_array_equal(result.times, [0, *tags.times, 8])
    for found, moments in (result, result.times), (qht.filter(model, tags, times=times), times):
        logs, states = zip(*(brute_force(model, tags, time) for time in moments), strict=True)
        np.testing.assert_allclose(found.running_log_likelihood, logs, atol=1e-12)
        np.testing.assert_allclose(np.reshape(found.states, (len(logs), -1)), states, atol=1e-13)
        assert float(found.log_likelihood) == approx(brute_force(model, tags)[0], abs=1e-12)
    blind = np.asarray(result.signals)[1:-1][np.arange(tags.clicks), tags.channels]
    assert not blind.any() and np.all(np.asarray(result.signals)[0] > 0)


def test_a_record_that_is_cut_into_segments_matches_brute_force():
    model, tags = chain(), random_tags(1, 160, 80.0)
    result = qht.filter(model, tags, save_every=7)
    for place in 3, -1:
        log, state = brute_force(model, tags, result.times[place])
        assert float(result.running_log_likelihood[place]) == approx(log, abs=1e-11)
        np.testing.assert_allclose(result.states[place], state, atol=1e-13)


def test_a_click_that_jitter_brings_early_ends_the_dead_time():
    """Each counter of a Poisson source costs its rate for as long as it is live."""
    source, dead = chain(clicks=[[3.0, 1.0]] * 2), {"dead_time": 1, "earlier": [-0.5, -9]}
    tags = qht.TimeTags(times=[0.495, 1, 1.49, 1.992], channels=[0, 1, 0, 1], duration=8, **dead)
    expected = 2 * np.log(3) - 3 * (8 - 2.49) - (8 - 1.992)
    assert float(qht.filter(source, tags).log_likelihood) == approx(expected, abs=1e-12)
    assert np.all(rescale(source, tags).chances[np.arange(4), tags.channels] > 0)
    with pytest.raises(ValueError, match="inside its dead time"):
        tags.with_dead_time(1.01)


def test_a_window_goes_on_from_inside_a_dead_time():
    tags = random_tags(0)
    cut = tags.times[1] + 0.1
    early, state = brute_force(chain(), tags, cut)
    late = qht.filter(chain(initial=state), tags.window(cut)).log_likelihood
    assert early + float(late) == approx(brute_force(chain(), tags)[0], abs=1e-12)


@pytest.mark.thorough
def test_fine_bins_approach_the_tags():
    model, tags = chain(), random_tags(2).with_dead_time(0)
    exact, dt = float(qht.log_likelihood(model, tags)), 1e-4
    binned = float(qht.log_likelihood(model, tags.bin(dt))) - tags.clicks * np.log(dt)
    assert binned == approx(exact, abs=10 * dt)


@pytest.mark.parametrize(
    ("omega", "longest"), [(3.0, 4000), (0.5, 200)], ids=["underdamped", "defective"]
)
def test_fluorescence_has_its_waiting_time_density(omega, longest):
    """From the ground state, the excited amplitude is Ωt/2·sinc(μt)·exp(-t/4), μ² = Ω²/4 - 1/16."""
    gaps = np.array([0.7, 1e-7, 2.0, longest, 0.4])
    tags = qht.TimeTags(times=gaps.cumsum(), channels=0, duration=gaps.sum())
    gaps, mu = np.diff(tags.times, prepend=0), np.sqrt(omega**2 / 4 - 1 / 16)
    expected = 2 * np.log(abs(omega * gaps / 2 * np.sinc(mu * gaps / np.pi))) - gaps / 2
    result = qht.filter(atom(omega, detector=qht.Counter), tags, observables=[sigma_z, sigma_minus])
    np.testing.assert_allclose(np.diff(result.running_log_likelihood)[:-1], expected, rtol=1e-6)
    np.testing.assert_allclose(result.expectations, [[-1, 0]] * 7, atol=1e-12)


def test_a_click_at_a_node_of_the_waiting_time_is_resolved_in_float32(float32):
    mu = np.sqrt(9 / 4 - 1 / 16)
    gap = np.pi / mu + 1e-4
    tags = qht.TimeTags(times=[gap], channels=0, duration=gap)
    result = qht.filter(atom(3.0, detector=qht.Counter), tags)
    assert (result.log_likelihood.dtype, result.states.dtype) == (np.float32, np.complex64)
    expected = 2 * np.log(abs(1.5 * np.sin(mu * gap) / mu)) - gap / 2
    assert float(result.log_likelihood) == approx(expected, abs=1e-5)


def log_waiting_time(omega, gap):
    mu = np.sqrt(omega**2 / 4 - 1 / 16 + 0j)
    return 2 * np.log(abs(omega * gap / 2 * np.sinc(mu * gap / np.pi))) - gap / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.vmap(jax.value_and_grad(f))),
        pytest.param(
            lambda f: lambda x, tags: jax.jvp(lambda x: jax.vmap(f)(x, tags), (x,), (0 * x + 1,)),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_traced_float32_resolves_what_the_model_nearly_forbids(transform, float32):
    """A click at a node of the waiting time, and one after a long gap at critical damping."""
    omegas, gaps = np.array([3.0, 0.5]), np.array([np.pi / np.sqrt(35 / 16) + 1e-4, 200])
    tags = qht.TimeTags(times=gaps[:, None], channels=0, duration=200)

    def log_likelihood(omega, tags):
        result = qht.filter(atom(omega, detector=qht.Counter), tags)
        return result.running_log_likelihood[1]

    value, slope = transform(log_likelihood)(omegas.astype(np.float32), tags)
    assert value.dtype == slope.dtype == np.float32
    np.testing.assert_allclose(value, log_waiting_time(omegas, gaps), rtol=1e-6)
    lower, upper = (log_waiting_time(omegas + step, gaps) for step in (-1e-9, 1e-9))
    np.testing.assert_allclose(slope, (upper - lower) / 2e-9, rtol=1e-5)


@pytest.mark.thorough
def test_traced_float32_keeps_the_ratio_and_the_curvature_of_a_long_record(float32):
    """Each log-likelihood is near -3e4, where float32 has steps of 2e-3."""
    tags = qht.TimeTags(times=np.arange(1, 30_001), channels=0, duration=30_000, resolution=1)

    def ratio(rate):
        null, rival = (chain([[0]], x, [1]) for x in ([1.0], rate[None]))
        return qht.log_likelihood_ratio(null, rival, tags)

    rate = 1 + 2.0**-7
    assert float(jax.jit(ratio)(np.float32(rate))) == approx(
        30_000 * (np.log(rate) + 1 - rate), rel=1e-6
    )
    for outer in jax.jacfwd, jax.jacrev:
        found = jax.jit(outer(jax.grad(ratio)))(np.float32(rate))
        assert float(found) == approx(-30_000 / rate**2, rel=1e-6)


def test_equal_stamps_and_forbidden_clicks():
    twice = qht.TimeTags(times=[1.0, 1.0], channels=0, duration=2)
    single, noisy = (atom(2.0, detector=qht.Counter, dark_rate=rate) for rate in (0.0, 0.1))
    result = qht.filter(single, twice)
    assert result.log_likelihood == -np.inf and not np.asarray(result.states)[2:].any()
    found = qht.filter(noisy, twice).log_likelihood
    assert float(found) == approx(brute_force(noisy, twice)[0], abs=1e-12)
    assert qht.log_likelihood_ratio(single, noisy, twice, running=True)[-1] == np.inf
    with pytest.raises(ValueError, match="forbidden by every hypothesis"):
        qht.log_likelihood_ratio(single, single, twice, running=True)


@pytest.mark.parametrize("spare", [0, pytest.param(20, marks=pytest.mark.thorough)])
def test_a_click_revives_a_state_that_a_long_gap_buried(spare, float32):
    """An emitter that bleaches for good is silent for a million lifetimes, and then clicks."""
    bleaching = chain(*(np.pad(x, (0, spare)) for x in ([[0, 1e3], [0, 0]], [1e9, 0], [1, 0])))
    tags = qht.TimeTags(times=[1e-3], channels=0, duration=1e-3)
    result = traced(bleaching, tags)
    assert float(result.log_likelihood) == approx(np.log(1e9) - 1e6 - 1, rel=1e-6)
    np.testing.assert_array_equal(result.final_state, bleaching.initial)


def test_a_faint_signal_from_a_fast_source_survives_float32(float32):
    """Switching at 1e12/s, the source is Poisson at its mean rate, to about rate/switching."""
    fast = chain([[0, 1e12], [3e12, 0]], [4.0, 0.0])
    tags = qht.TimeTags(times=[0.5, 3.0, 7.0], channels=0, duration=10)
    result = traced(fast, tags)
    assert float(result.log_likelihood) == approx(3 * np.log(3) - 30, rel=1e-6)


@pytest.mark.thorough
def test_a_mixture_and_a_batch_are_their_parts():
    parts, members = [chain(), chain(clicks=CLICKS[::-1])], [random_tags(3), random_tags(4, 4)]
    times, channels = ([getattr(x, name) for x in members] for name in ("times", "channels"))
    tags = qht.TimeTags(times=times, channels=channels, duration=8, dead_time=[0.3, 0.2])
    logs = np.array([[brute_force(part, each)[0] for part in parts] for each in members])
    result = qht.filter(qht.MixtureModel(parts, weights=[0.2, 0.8]), tags, save_every=None)
    expected = scipy.special.logsumexp(logs, 1, [[0.2, 0.8]])
    np.testing.assert_allclose(result.log_likelihood, expected)
    np.testing.assert_allclose(result.final_state, [0.2, 0.8] * np.exp(logs - expected[:, None]))
    np.testing.assert_allclose(qht.posterior(parts, tags, priors=[0.2, 0.8]), result.final_state)
    ratio = qht.decide(*parts, tags, combine=True).log_likelihood_ratio
    assert float(ratio) == approx(np.diff(logs).sum())


@pytest.mark.thorough
def test_rescaled_intervals_integrate_the_filtered_rate():
    model, tags = chain(), random_tags(0)
    times = (np.arange(8000) + 0.5) / 1000
    rates = np.array([brute_force(model, tags, time)[1] for time in tags.times - 1e-10]) @ CLICKS
    found = rescale(model, tags)
    live = found.chances > 0
    np.testing.assert_allclose(found.chances * found.rates[:, None], rates * live, rtol=1e-8)
    integral = np.asarray(qht.filter(model, tags, times=times).signals).sum(1).cumsum() / 1000
    reached = np.interp([*tags.times, 8], times + 0.0005, integral)
    np.testing.assert_allclose(found.intervals.cumsum(), reached, atol=5e-3)
    alone = rescale(chain(clicks=CLICKS[:, 1]), tags.select(1))
    np.testing.assert_allclose(rescale(model, tags, channel=1).intervals, alone.intervals)


@pytest.mark.thorough
def test_a_larger_model_matches_brute_force_chunk_by_chunk(monkeypatch):
    monkeypatch.setattr("qhtjax.inference.clicks.following._CHUNK", 1)
    model, tags = random_model(1, 5, "cc"), random_tags(7, 100, 50.0)
    result = qht.filter(model, tags)
    for place in 70, -1:
        log, state = brute_force(model, tags, result.times[place])
        assert float(result.running_log_likelihood[place]) == approx(log, abs=1e-11)
        np.testing.assert_allclose(np.ravel(result.states[place]), state, atol=1e-13)


@pytest.mark.thorough
def test_models_and_tags_may_be_mapped_over(float32):
    members = [random_tags(3), random_tags(4, 4)]
    times, channels = ([getattr(x, name) for x in members] for name in ("times", "channels"))
    tags = qht.TimeTags(times=times, channels=channels, duration=8, dead_time=[0.3, 0.2])

    def run(scale, tags):
        return qht.filter(chain(scale * RATES.astype(np.float32)), tags, throw=False)

    result = jax.vmap(run)(np.float32([2, -1]), tags)
    expected = brute_force(chain(2 * RATES), members[0])[0]
    assert float(result.log_likelihood[0]) == approx(expected, abs=1e-4)
    np.testing.assert_allclose(result.times[0], [0, *members[0].times, 8], rtol=1e-6)
    assert result.status[1] == qht.Status.BAD_RATE and np.isnan(result.log_likelihood[1])


@pytest.mark.thorough
def test_reverse_mode_keeps_no_state_for_each_click():
    """Sixteen coordinates and their exponents would be 256 bytes a click."""

    def memory(clicks):
        tags = qht.TimeTags(times=np.arange(clicks), channels=0, duration=clicks, resolution=1)

        def total(clicks):
            return qht.log_likelihood(chain(np.ones((16, 16)), clicks, np.eye(16)[0]), tags)

        program = jax.jit(jax.grad(total)).lower(np.ones(16)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(10**6) - memory(5 * 10**5) < 40 * 5 * 10**5


def differences(function, point, step=1e-4):
    steps = step * np.eye(len(point))
    return np.array([function(point + x) - function(point - x) for x in steps]) / (2 * step)


@pytest.mark.slow
def test_derivatives_match_differences_where_a_parameter_is_zero():
    tags = random_tags(5).select(0).with_dead_time(0.25)

    def build(p):
        return atom(p[0], p[1], qht.Counter, dark_rate=0.2, local_oscillator=0.5j)

    def exact(p):
        return brute_force(build(p), tags)[0]

    point = np.array([0.0, 0.7])
    gradient = jax.jit(jax.grad(lambda p, tags: qht.log_likelihood(build(p), tags)))(point, tags)
    np.testing.assert_allclose(gradient, differences(exact, point), rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(("clicks", "outer"), [(400, jax.jacfwd), (12, jax.jacrev)])
def test_second_derivatives_match_differences(clicks, outer):
    tags, point = random_tags(6, clicks, clicks / 2), np.array([0.7, 3.0])

    def build(p):
        return chain([[0, p[0]], [0.4, 0]], [[p[1], 1.0], [0.2, 0.5]])

    def slope(p):
        return differences(lambda p: brute_force(build(p), tags)[0], p, 1e-3)

    found = jax.jit(outer(jax.grad(lambda p: qht.log_likelihood(build(p), tags))))(point)
    np.testing.assert_allclose(found, differences(slope, point, 1e-3), rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (atom(1.0), r"has currents.*\.bin\(dt\)"),
        (atom(1.0, jnp.cos, qht.Counter), r"depends on time.*\.bin\(dt\)"),
        (
            qht.QuantumModel(initial=np.eye(17)[0], detectors=[qht.Counter(np.eye(17))]),
            r"17 levels.*\.bin\(dt\)",
        ),
        (chain(), "2 counter.*`select` or `merge`"),
        (chain(RATES * 1e20, CLICKS[:, 0]), "one unit of time"),
        (
            qht.QuantumModel(
                hamiltonian=1e16 * sigma_z, initial=PLUS, detectors=[qht.Counter(sigma_minus)]
            ),
            "rotating frame",
        ),
        (
            qht.MarkovModel(rates=RATES, initial=[1, 0], click_rates=[1, 1], cutoff=[1]),
            "`cutoff` states",
        ),
    ],
)
def test_models_that_cannot_be_followed_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        qht.filter(model, qht.TimeTags(times=[0.5], channels=0, duration=2))
