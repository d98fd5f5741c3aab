"""The pattern of a traced operator holds every element that any parameters make non-zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qhtjax as qht
from qhtjax.linear.sparse import Sparse, dense
from qhtjax.models.quantum.zeros import with_known_zeros

A = np.asarray(qht.operators.destroy(5)).real
OPERATORS = {
    "a rate": lambda p: jnp.sqrt(p[0] ** 2) * A,
    "terms that cancel at the start": lambda p: p[0] * A - p[1] * A + A.T,
    "a phase": lambda p: jnp.exp(1j * p[0].astype(complex)) * A.astype(complex) / 2,
    "products": lambda p: (p[0] * A) @ (p[1] * A.T + A),
    "jax.numpy's constructors": lambda p: jnp.diag(p[0] * jnp.arange(1.0, 5), 1) + jnp.eye(5),
    "a tensor product": lambda p: jnp.kron(p[0] * A[:1, 1:2], A),
    "a term that switches on": lambda p: A + jax.nn.relu(p[0] - 1) * A.T,
    "single elements": lambda p: jnp.zeros((5, 5)).at[0, 3].add(p[0]).at[1, 1].add(p[1]),
}
FULL = {
    "a traced choice": lambda p: jnp.where(p[0] > 1, A, A.T),
    "a function of each element": lambda p: jnp.cos(p[0] * A),
    "an exponential": lambda p: jax.scipy.linalg.expm(p[0] * (A - A.T)),
}


@pytest.mark.parametrize("name", [*OPERATORS, *FULL])
def test_the_pattern_is_that_of_all_parameters(name):
    operator, layouts = (OPERATORS | FULL)[name], []

    def build(p):
        return qht.QuantumModel(initial=np.eye(5)[0], dissipators=[operator(p)])

    @jax.jit
    def found(p):
        (matrix,) = with_known_zeros(build, p).dissipators
        layouts.append(matrix.layout if isinstance(matrix, Sparse) else None)
        return dense(matrix)

    points = jnp.array([[0.5, 0.5], [2.0, -1.0], [0.0, 0.3]])
    for point in points:
        assert_allclose(found(point), operator(point), atol=1e-12)
    assert (layouts[0] is None) == (name in FULL)
    if name in OPERATORS:
        pattern = np.zeros((5, 5), bool)
        pattern[layouts[0].entries.rows, layouts[0].entries.columns] = True
        assert_array_equal(pattern, np.any([operator(x) != 0 for x in points], 0))


def test_a_gradient_is_that_of_dense_operators_where_a_term_vanishes():
    record = qht.Record(dt=0.02, increments=np.random.default_rng(0).normal(size=12) * 0.14)

    def build(p):
        detectors = [qht.Homodyne(p[1] * A, efficiency=0.7)]
        hamiltonian = p[0] * (A + A.T) + np.diag([0, 0, 1.0, 3, 6])
        return qht.QuantumModel(hamiltonian=hamiltonian, initial=np.eye(5)[1], detectors=detectors)

    point, step = np.array([0.0, 0.8]), 1e-5
    found = jax.jit(jax.grad(lambda p: qht.log_likelihood(with_known_zeros(build, p), record)))
    ends = [
        [qht.log_likelihood(build(point + x), record) for x in (y, -y)] for y in step * np.eye(2)
    ]
    assert_allclose(found(point), np.subtract(*np.transpose(ends)) / (2 * step), rtol=1e-6)
