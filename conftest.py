"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, one on each core

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

# The tests spend their time tracing and compiling, which these settings make about twice as fast.
# Set `XLA_FLAGS=` to test with XLA's default CPU emitters.
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1" + _OLDER_EMITTERS)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 100)

collect_ignore = ["tests/records/against_dynamiqs.py"]  # a script, which a test starts

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def float32(monkeypatch):
    """JAX's default precision, which most users run.

    On JAX 0.10, a live trace in float64 spoils its NumPy constants for float32, so ours are copied.
    """
    from qhtjax import operators

    copies = {id(x): x.copy() for x in vars(operators).values() if isinstance(x, np.ndarray)}
    for module in [x for name, x in sys.modules.items() if name.startswith(("qhtjax", "tests"))]:
        for name, value in list(vars(module).items()):
            if id(value) in copies:
                monkeypatch.setattr(module, name, copies[id(value)])
    with jax.enable_x64(False):
        yield


@pytest.fixture
def defaults(float32):
    """JAX as users find it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_code(tmp_path_factory):
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
    gc.collect()  # on JAX 0.10, a trace in float64 spoils its NumPy constants for float32
