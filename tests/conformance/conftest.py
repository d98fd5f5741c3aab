import gc
import itertools
import os

import jax
import pytest

_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
}


@pytest.fixture(autouse=True, scope="module")
def _as_users_run_it():
    """JAX's default settings, for all threads, and XLA's default CPU emitters."""
    before = {name: getattr(jax.config, name) for name in _DEFAULTS}
    flags = os.environ.get("XLA_FLAGS", "").replace("fusion_emitters=false", "fusion_emitters=true")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", flags)
        for name, value in _DEFAULTS.items():
            jax.config.update(name, value)
        yield
    for name, value in before.items():
        jax.config.update(name, value)


_TESTS = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_compiled_code_often():
    """Each kernel holds memory maps, and XLA crashes once a process has used up Linux's 65,530."""
    yield
    if next(_TESTS) % 16 == 0:
        jax.clear_caches()
        gc.collect()
