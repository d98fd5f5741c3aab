"""What a case of the survey works on, and what its result is checked against."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from kinds import KINDS, NULL, TRUE
from timing import require

import qhtjax as qht

CHECKED = 96  # records that are filtered again in float64


class Job(NamedTuple):
    run: Callable[[], Any]
    check: Callable[[Any], None]
    work: float
    unit: str
    compilations: float = np.inf  # the most, over all calls


def close(found: Any, expected: Any, tolerance: float = 2e-3) -> None:
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        require(ours, theirs, tolerance * (1 + abs(theirs)))


def between(found: Any, low: Any, high: Any) -> None:
    require(found, (low + high) / 2, (high - low) / 2)


def near_mean(found: float, error: float, samples: np.ndarray) -> None:
    """Within four standard errors of both, and the worth of two samples."""
    spread = np.hypot(error, samples.std() / len(samples) ** 0.5)
    require(found, samples.mean(), 4 * spread + 2 * max(abs(samples).max(), 1) / len(samples))


@dataclasses.dataclass
class Setting:
    """One kind of model at one size. Its records are drawn under h1."""

    name: str
    size: str
    precision: str
    folder: Path  # for files, and for what the cases of this kind and size share

    def __post_init__(self) -> None:
        kind = KINDS.get(self.name, KINDS["quantum"])
        self.large = self.size == "large"
        self.build, self.records, self.bins, dt, _ = kind if self.large else kind.small()
        self.dt, self.duration = None if self.name == "tags" else dt, self.bins * dt
        self.h0, self.h1 = self.pair = self.build(NULL), self.build(TRUE)
        self.key, self.steps = jax.random.key(11), self.records * self.bins
        span = {"dt": self.dt, "duration": self.duration, "trajectories": self.records}
        self.sampling = span | {"key": self.key, "progress": False}
        self.theory = {"duration": self.duration} if self.name == "gaussian" else self.sampling

    def _kept(self, name: str, compute: Callable[[], Any]) -> Any:
        path = self.folder / f"{name}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps(jax.device_get(compute())))
        return pickle.loads(path.read_bytes())

    @functools.cached_property
    def drawn(self) -> qht.Simulation:
        return self._kept("drawn", lambda: qht.simulate(self.h1, **self.sampling))

    @property
    def record(self) -> qht.Record | qht.TimeTags:
        return self.drawn.record

    def _filtered(self, name: str, *parameters: float) -> list[qht.Filtered]:
        """The float64 filter on the first records."""

        def compute() -> list[qht.Filtered]:
            record, options = self.record[:CHECKED], {"save_every": None, "progress": False}
            with jax.enable_x64(True):
                return [qht.filter(self.build(x), record, **options) for x in parameters]

        return self._kept(name, compute)

    def exact(self, hypothesis: int = 1) -> qht.Filtered:
        return self._filtered("exact", NULL, TRUE)[hypothesis]

    def log_ratios(self) -> np.ndarray:
        return self.exact(1).log_likelihood - self.exact(0).log_likelihood

    def scores(self) -> np.ndarray:
        up, down = self._filtered("neighbours", TRUE + 1e-4, TRUE - 1e-4)
        return (up.log_likelihood - down.log_likelihood) / 2e-4

    def bayes_errors(self) -> np.ndarray:
        """Samples whose mean is the Bayes error."""
        return np.minimum(1, np.exp(-self.log_ratios())) / 2

    def check_likelihoods(self, found: Any, count: int = CHECKED) -> None:
        close(np.ravel(found)[:count], self.exact().log_likelihood[:count])

    def check_states(self, found: Any) -> None:
        """Final states. A ket's phase is arbitrary."""
        same = abs if self.name == "ket" else np.asarray
        exact = self.exact().final_state
        close(*jax.tree.map(lambda x: same(np.asarray(x)[:CHECKED]), (found, exact)))

    def check_miss(self, found: float, error: float) -> None:
        near_mean(found, error, 1.0 * (self.log_ratios() < 0))

    def over_records(self, run: Callable, check: Callable, count: int | None = None) -> Job:
        """A job that is a function of the records, or of the first `count`."""
        record = self.record if count is None else self.record[:count]
        count = record.batch_shape[0]
        work = (
            (int(np.sum(record.clicks)), "clicks")
            if self.dt is None
            else (count * self.bins, "bins")
        )
        return Job(lambda: run(record), check, *work)
