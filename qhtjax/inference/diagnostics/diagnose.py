"""Whether a record could have come from a model."""

import zlib
from typing import Any

import jax
import numpy as np
from jax import Array

from qhtjax.engine.noise import check_key
from qhtjax.inference.diagnostics.binned import examine_bins
from qhtjax.inference.diagnostics.result import Diagnosis
from qhtjax.inference.diagnostics.statistics import least_of
from qhtjax.inference.diagnostics.tagged import examine_tags
from qhtjax.inference.replay import check_record
from qhtjax.models.interface import AbstractModel
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.status import python_number
from qhtjax.tracing import is_concrete, is_staging

_OUTLIER_SHARE = 0.05  # of the level. That check's p-value is only a bound, so it uses far less.


def diagnose(
    model: AbstractModel,
    record: Record | TimeTags,
    *,
    level: float = 0.01,
    key: Array | None = None,
    solver: Any = None,
    progress: bool = True,
) -> Diagnosis:
    """Test whether `model` fits `record`: the mean, variance and whiteness of its innovations,
    and the rescaled times between its clicks. The trials of a batch are pooled.

    Args:
        level: How often a true model may be rejected.
        key: The test draws random numbers. By default they are seeded by the record itself, so
            one record always gets one answer.

    >>> import qhtjax as qht
    >>> steady = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[1])
    >>> result = qht.diagnose(steady, qht.Record(dt=1, counts=[0, 0, 0, 4] * 250))
    >>> result.fits, round(result.check("rate").value), round(result.check("variance").value)
    (False, 1, 3)
    """
    if not is_concrete(model, record, key) or is_staging():
        raise ValueError("`diagnose` runs on the host. Call it outside `jit`, `vmap` and `grad`.")
    if not 0 < (level := python_number(level, "level")) < 1:
        raise ValueError(f"`level` must lie between 0 and 1, not {level}.")
    if not isinstance(record, TimeTags):
        check_record([model], record)
    key = _own_key(record, key)
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
    if isinstance(record, TimeTags):
        fields = examine_tags(model, record, random, solver, progress)
    else:
        fields = examine_bins(model, record, key, random, solver, progress)
    bounds = [x.p_value / _OUTLIER_SHARE for x in fields["checks"] if x.name == "outlier"]
    others = least_of([x.p_value for x in fields["checks"] if x.name != "outlier"])
    return Diagnosis(p_value=min([others, *bounds]), level=level, **fields)


def _own_key(record: Any, key: Array | None) -> Array:
    """A key that shares no noise with a simulation from the same one, nor with another record."""
    key = jax.random.key(0) if key is None else key
    check_key(key)
    checksum = 0
    for leaf in jax.tree.leaves(record):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return jax.random.fold_in(key, np.uint32(checksum | 1 << 31))
