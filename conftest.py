"""Settings for the tests and for the examples in docstrings."""

import os

import jax
import pytest

# The tests spend their time compiling, which XLA's older CPU emitters do a third faster.
# Set `XLA_FLAGS=` to test with the default ones.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def float32():
    """JAX's default precision, which most users run."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
