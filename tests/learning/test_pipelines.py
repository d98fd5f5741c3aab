import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import qhtjax as qht
from qhtjax.operators import sigma_z
from tests.support import KEY, assert_mean

RUN = {"key": KEY, "dt": 0.25, "duration": 2, "batch_size": 64}


def level(signal):
    """A constant signal in white noise, whose log-likelihood is `signal·Y - signal²·T/2`."""
    return qht.QuantumModel(initial=[1.0], detectors=[qht.Homodyne(signal / 2 * np.eye(1))])


def level_likelihood(signal, record):
    return signal * np.sum(record.increments, (1, 2)) - signal**2 * record.duration / 2


@pytest.mark.slow
def test_labels_and_exact_answers_belong_to_their_records():
    data = qht.labelled_records(level(-0.5), level(1.0), priors=[0.7, 0.3], **RUN)
    batches = list(itertools.islice(data, 100))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    ratio = level_likelihood(1.0, joined.record) - level_likelihood(-0.5, joined.record)
    np.testing.assert_allclose(joined.log_likelihood_ratio, ratio, atol=1e-12)
    np.testing.assert_allclose(joined.posterior[:, 1], 1 / (1 + 7 / 3 * np.exp(-ratio)))
    totals = joined.record.increments.sum((1, 2))
    noise = (totals - 2 * np.array([-0.5, 1.0])[joined.label]) / 2**0.5
    assert scipy.stats.kstest(noise, "norm").pvalue > 1e-3
    assert len(np.unique(noise.round(12))) == len(noise)
    labels = joined.label.reshape(100, 64)
    assert set(labels.sum(1)) == {19, 20}
    assert_mean(labels.sum(1), 0.3 * 64)
    assert_mean(labels[:, :8].ravel(), 0.3)  # shuffled

    resumed = next(data.starting_at(57))
    assert eqx.tree_equal(resumed, batches[57])
    assert not eqx.tree_equal(data[2**32 + 57], resumed)


@pytest.mark.thorough
def test_a_traced_index_gives_the_same_batch():
    data = qht.labelled_records(level(-0.5), level(1.0), priors=[0.7, 0.3], **RUN)
    assert eqx.tree_equal(jax.jit(lambda n: data[n])(57), data[57], rtol=1e-10, atol=1e-12)


@pytest.mark.thorough
def test_many_hypotheses_of_counts_get_their_posteriors():
    rates, priors = np.array([0.5, 1.0, 3.0]), np.array([0.25, 0.0, 0.75])
    lamps = [qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[[x]]) for x in rates]
    batch = qht.labelled_records(*lamps, priors=priors, **RUN)[0]
    assert np.bincount(batch.label).tolist() == [16, 0, 48] and batch.log_likelihood_ratio is None
    clicks = np.sum(np.asarray(batch.record.counts), 1)
    joint = priors * scipy.stats.poisson.pmf(clicks, 2 * rates)
    np.testing.assert_allclose(batch.posterior, joint / joint.sum(1, keepdims=True), atol=1e-9)
    assert_mean(clicks[:, 0] - 2 * rates[np.asarray(batch.label)], 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"priors": [0.5, 0.6]}, "(?i)priors|probabilit"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"duration": 2.1}, "whole number of bins"),
        ({"key": 0}, "JAX key"),
    ],
)
def test_bad_options_are_refused_before_any_batch(change, message):
    with pytest.raises(ValueError, match=message):
        qht.labelled_records(level(0.0), level(1.0), **RUN | change)


@pytest.mark.parametrize("index", [-1, 0.5, slice(3), 2**64])
def test_batches_have_whole_numbers(index):
    with pytest.raises(ValueError, match="`index`|numbered"):
        qht.labelled_records(level(0.0), level(1.0), **RUN)[index]


class Readout(eqx.Module):
    """A layer before a filter, a model as a field, and a layer after it."""

    offset: jax.Array
    model: qht.QuantumModel
    head: eqx.nn.Linear

    def __call__(self, increments):
        record = qht.Record(dt=0.25, increments=increments - 0.25 * self.offset)
        result = qht.filter(self.model, record, observables=[sigma_z], save_every=None)
        return self.head(result.expectations[-1].real)[0], result.log_likelihood


@pytest.mark.thorough
def test_training_reaches_the_layers_on_both_sides_of_a_filter_and_the_model_in_it():
    spin = qht.QuantumModel(
        initial=np.eye(2) / 2, detectors=[qht.Homodyne(qht.Modulated(0.2, sigma_z))]
    )
    signs = np.resize([1, -1], 2000)
    noise = np.random.default_rng(0).normal(size=(2000, 8, 1))
    increments = 0.25 * (0.3 + signs[:, None, None]) + 0.5 * noise  # 2 × the coefficient 0.5

    def trained(net):
        return net.offset, net.model.detectors[0].operator.coefficient, net.head

    start = Readout(jnp.zeros(()), spin, eqx.nn.Linear(1, 1, key=KEY))

    def loss(weights):
        guess, likelihood = jax.vmap(eqx.tree_at(trained, start, weights))(increments)
        shift = level_likelihood(weights[0], qht.Record(dt=0.25, increments=increments))
        return ((guess - signs.astype(float)) ** 2 - likelihood - shift).mean()

    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, 150))
    offset, coefficient, head = qht.optimise(
        loss, trained(start), optimiser=optimiser, steps=150
    ).parameters
    # The standard errors are about 0.02, 0.01 and 0.02. The best guess of the sign is ⟨σz⟩ itself.
    mirrored = np.sign(coefficient)  # swapping the two levels changes no output
    found = [offset, mirrored * coefficient, mirrored * head.weight[0, 0], head.bias[0]]
    np.testing.assert_array_less(abs(np.array(found) - [0.3, 0.5, 1, 0]), [0.08, 0.04, 0.08, 0.08])


def unknown_signal():
    """A NumPyro model. The posterior has the precision 1 + T = 5, and the mean Y/5 = 3.2/5."""
    import numpyro

    record = qht.Record(dt=0.25, increments=np.full((2, 8, 1), 0.2))
    signal = numpyro.sample("signal", numpyro.distributions.Normal(0.0, 1.0))
    numpyro.factor("record", qht.log_likelihood(level(signal), record, throw=False))


@pytest.mark.thorough
def test_numpyro_differentiates_the_likelihood():
    numpyro = pytest.importorskip("numpyro")

    def density(signal):
        return numpyro.infer.util.log_density(unknown_signal, (), {}, {"signal": signal})[0]

    assert jax.jit(jax.grad(density))(0.3) == pytest.approx(3.2 - 5 * 0.3)


@pytest.mark.thorough
def test_nuts_samples_the_posterior_that_conjugacy_gives():
    numpyro = pytest.importorskip("numpyro")
    kernel = numpyro.infer.NUTS(unknown_signal)
    chain = numpyro.infer.MCMC(kernel, num_warmup=100, num_samples=1000, progress_bar=False)
    with jax.numpy_dtype_promotion("standard"):  # NumPyro's own code needs it
        chain.run(KEY)
    samples = np.asarray(chain.get_samples()["signal"])
    effective = numpyro.diagnostics.effective_sample_size(samples[None])
    scores = (samples - 3.2 / 5) * 5**0.5
    assert abs(scores.mean()) < 4 / effective**0.5
    assert abs(scores.var() - 1) < 4 * (2 / effective) ** 0.5
