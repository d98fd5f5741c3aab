import jax.numpy as jnp
import numpy as np
import pytest

import qhtjax as qht
from qhtjax.operators import ground, sigma_minus, sigma_x
from tests.support import atom

torch = pytest.importorskip("torch")

INCREMENTS = np.random.default_rng(0).normal(size=(3, 20, 1)) * 0.1**0.5
RECORD = qht.Record(dt=0.1, increments=INCREMENTS)


def test_tensors_serve_as_records_operators_and_parameters():
    detector = qht.Homodyne(
        torch.tensor(sigma_minus).to_sparse(),
        efficiency=torch.tensor(0.75, dtype=torch.float64),
        phase=torch.tensor(1.0, dtype=torch.float64),
    )
    model = qht.QuantumModel(
        hamiltonian=torch.tensor(sigma_x), initial=torch.tensor(ground), detectors=[detector]
    )
    increments = torch.tensor(INCREMENTS)
    record = qht.Record(dt=torch.tensor(0.1, dtype=torch.float64), increments=increments)
    increments.zero_()  # as a data loader reuses its buffer
    expected = qht.log_likelihood(atom(2, 0.75, phase=1.0), RECORD)
    np.testing.assert_allclose(qht.log_likelihood(model, record), expected, rtol=1e-12)
    assert qht.Record(dt=1, counts=torch.tensor([0, 2])).counts.tolist() == [[0], [2]]


def test_memory_is_shared_both_ways():
    result = qht.filter(atom(2), RECORD)
    converted = qht.to_torch(result)
    assert converted.states.dtype == torch.complex128
    assert converted.states.data_ptr() == result.states.unsafe_buffer_pointer()
    np.testing.assert_array_equal(converted.states.numpy(), result.states)
    tensor = torch.arange(64.0)
    assert qht.from_torch({"x": tensor})["x"].unsafe_buffer_pointer() == tensor.data_ptr()


def test_views_keep_their_values():
    base = torch.tensor([[1 + 2j, 3 - 1j, 2j], [4j, 5, 1]])
    for view in (base.conj(), base.conj().imag, base.T, base[:, ::2], base[0].expand(2, 3)):
        assert qht.from_torch(view).tolist() == view.tolist()
    assert qht.Record(dt=1, increments=base.conj().imag).increments[0].tolist() == [-2, 1, -2]
    for array in (sigma_x, np.arange(4.0)[::-1], np.float32(2), np.broadcast_to(1.0, (2,))):
        assert qht.to_torch(array).tolist() == array.tolist()


def test_a_gradient_is_never_dropped_silently():
    phase = torch.tensor(0.3, requires_grad=True)
    for convert in (qht.from_torch, lambda x: qht.Homodyne(sigma_minus, phase=x)):
        with pytest.raises(ValueError, match="torch_function"):
            convert(phase)
    with torch.no_grad():
        assert qht.from_torch(phase) == phase.item()


@pytest.mark.slow
def test_backward_through_a_filter_matches_finite_differences():
    @qht.torch_function
    def likelihood(omega, oscillator, *, counts):
        model = atom(omega, 0.8, qht.Counter, local_oscillator=oscillator)
        record = qht.Record(dt=0.1, counts=counts)
        result = qht.filter(model, record, solver=qht.Splitting(max_counts=2))
        return result.log_likelihood, result.final_state, result.status

    counts = torch.tensor([0, 0, 1, 0, 0, 1])
    omega = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    oscillator = torch.tensor(0.3 + 0.4j, dtype=torch.complex128, requires_grad=True)
    assert likelihood(omega, oscillator, counts=counts)[2] == 0
    assert torch.autograd.gradcheck(
        lambda *inputs: likelihood(*inputs, counts=counts)[:2], (omega, oscillator)
    )


def test_writes_in_place_spoil_no_gradient_and_second_derivatives_raise():
    x = torch.ones(64, requires_grad=True)
    result = qht.torch_function(jnp.exp)(x)
    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.grad(result.sum(), x, create_graph=True)
    result.mul_(2).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 * np.e, rtol=1e-6)
