import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qhtjax.engine import kernel
from qhtjax.engine.fused import launch


def without_launching(body, inputs, types, groups):
    """The kernel's body on ordinary references, one group of lanes after another."""
    given = [jax.new_ref(x) for x in inputs]
    results = [jax.new_ref(jnp.zeros(x.shape, x.dtype)) for x in types]

    def run(group, _):
        body(group * launch.LANES, given, results)

    jax.lax.fori_loop(np.int32(0), np.int32(groups), run, None)
    return [ref[...] for ref in results]


@pytest.fixture
def emulated_kernel(monkeypatch):
    """Each kernel is lowered for CUDA and then run on the CPU. Gives the list of those lowered."""
    from jax.experimental.pallas import mosaic_gpu

    real, lowered = launch.launch, []

    def emulate(body, inputs, types, groups):
        def on_a_gpu(inputs):
            return real(body, inputs, types, groups)

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with jax.numpy_dtype_promotion("standard"):  # which Pallas itself needs
            text = jax.jit(on_a_gpu).trace(shapes).lower(lowering_platforms=("cuda",)).as_text()
            assert "mosaic_gpu" in text
            lowered.append(body)
            if hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
                with mosaic_gpu.force_gpu_interpret_mode():
                    return on_a_gpu(inputs)
        return without_launching(body, inputs, types, groups)

    monkeypatch.setattr(launch, "launch", emulate)
    monkeypatch.setattr(kernel, "supported", lambda: True)
    return lowered
