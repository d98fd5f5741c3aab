"""JAX's default settings and XLA's default CPU emitters, which need a process of their own."""

import gc
import itertools
import os

import jax
import pytest

os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
jax.config.update("jax_enable_x64", False)
jax.config.update("jax_numpy_rank_promotion", "allow")
jax.config.update("jax_numpy_dtype_promotion", "standard")

_TESTS = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_compiled_code_often():
    """Each kernel holds memory maps, and XLA crashes once a process has used up Linux's 65,530."""
    yield
    if next(_TESTS) % 16 == 0:
        jax.clear_caches()
        gc.collect()
