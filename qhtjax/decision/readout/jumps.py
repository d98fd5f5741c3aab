"""A shot whose state may jump once, to any other, at any time. Time is in samples here."""

from typing import NamedTuple

import numpy as np

from qhtjax.decision.readout.noise import Noise
from qhtjax.decision.readout.scorer import Scorer

_MOST_TIMES, _FEWEST_TIMES, _MOST_PATHS = 64, 6, 768
_CROWDING = 1.5  # jump times are closer together early on, where they decide the answer
_FEWEST_JUMPS = 5  # from which the transient after a jump is learnt


def jump_edges(samples: int, classes: int) -> np.ndarray:
    """Of the cells of time, each of which stands for all the jumps inside it."""
    cells = min(max(_MOST_PATHS // (classes * (classes - 1)), _FEWEST_TIMES), _MOST_TIMES)
    return samples * np.linspace(0, 1, min(cells, 8 * samples) + 1) ** _CROWDING


def ring_times(samples: int) -> np.ndarray:
    return 2.0 ** np.arange(max(samples.bit_length() - 1, 1)) / 2


class Paths(NamedTuple):
    """For each class, path 0 stays in it. The others jump: to each other class, in each cell.

    After a jump from i to j at τ, the mean is `μ_j(t) + g(t - τ)·(μ_i(τ) - μ_j(τ))`, as behind a
    linear cavity. The transient g is a sum of exponentials, with complex weights for two channels.

    Attributes:
        responses: `(classes, samples·channels)`, the μ.
        rates: `(classes, classes - 1)`, to each of the others in order.
        transients: `(classes, classes - 1, weights)`.
        edges: Those of `jump_edges`; or only the shot's start, for no jumps.
    """

    responses: np.ndarray
    rates: np.ndarray
    transients: np.ndarray
    edges: np.ndarray
    channels: int

    @property
    def samples(self) -> int:
        return self.responses.shape[1] // self.channels

    @property
    def middles(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def ringing(self, ring: int | None) -> "Paths":
        """With all transients the exponential of that number among `ring_times`, or none."""
        count = len(ring_times(self.samples)) * (2 if self.channels == 2 else 1)
        weights = np.broadcast_to(np.arange(count) == ring, (*self.rates.shape, count))
        return self._replace(transients=weights.astype(float))

    def log_chances(self) -> np.ndarray:
        """`(classes, paths)`."""
        total = self.rates.sum(1, keepdims=True)
        cells = np.log(-np.expm1(-total * np.diff(self.edges))) - total * self.edges[:-1]
        jumps = np.log(self.rates / total)[:, :, None] + cells[:, None]
        return np.concatenate([-total * self.edges[-1], jumps.reshape(len(total), -1)], 1)

    def means(self) -> np.ndarray:
        """`(classes, paths, samples·channels)`."""
        before, decays = self._timing()
        means = np.empty((*self.rates.shape, len(before), self.responses.shape[1]))
        for pair in np.ndindex(self.rates.shape):
            abrupt, directions = self._jump(pair, before)
            weights = self.transients[pair].reshape(len(directions), -1)
            transient = np.einsum("dk,kjt,djc->jtc", weights, decays, directions, optimize=True)
            means[pair] = abrupt + transient.reshape(abrupt.shape)
        jumps = means.reshape(len(means), -1, means.shape[-1])
        return np.concatenate([self.responses[:, None], jumps], 1)

    def scorer(self, noise: Noise) -> Scorer:
        means = self.means()
        white = noise.whiten(means.reshape(-1, means.shape[-1]))
        energies = np.sum(white**2, 1).reshape(means.shape[:2])
        return Scorer(noise.filters(white).reshape(means.shape), self.log_chances() - energies / 2)

    def refitted(self, counts: np.ndarray, sums: np.ndarray, noise: Noise) -> "Paths":
        """Given how many shots took each path, and their sums: the next step of the EM method."""
        stayed = counts[:, 0] + 1  # one more shot, of the last response, in case none stayed
        responses = noise.smooth((sums[:, 0] + self.responses) / stayed[:, None], stayed)
        paths = self._replace(responses=responses)
        if not len(self.middles):
            return paths
        jumps = counts[:, 1:].reshape(*self.rates.shape, -1)
        exposure = stayed * self.edges[-1] + jumps.sum(1) @ self.middles
        sums, transients = sums[:, 1:].reshape(*jumps.shape, -1), self.transients.copy()
        for pair in np.ndindex(self.rates.shape):
            if jumps[pair].sum() >= _FEWEST_JUMPS:
                transients[pair] = paths._transient(pair, jumps[pair], sums[pair], noise)
        # Half a jump more keeps every rate above zero.
        return paths._replace(rates=(jumps.sum(2) + 0.5) / exposure[:, None], transients=transients)

    def rate_matrix(self) -> np.ndarray:
        """`[from, to]`, with a diagonal of zeros."""
        matrix = np.zeros((len(self.rates),) * 2)
        matrix[~np.eye(len(matrix), dtype=bool)] = self.rates.ravel() if len(self.middles) else 0
        return matrix

    def _timing(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's share before each jump, and `(rings, jumps, samples)` decays after it."""
        since = np.arange(self.samples) - self.middles[:, None]
        before, rings = np.clip(-since, 0, 1), ring_times(self.samples)[:, None, None]
        start, stop = np.maximum(since, 0), np.maximum(since + 1, 0)
        return before, rings * (np.exp(-start / rings) - np.exp(-stop / rings))

    def _jump(self, pair: tuple[int, ...], before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means with no transient, and the `(1 or 2, jumps, channels)` that g multiplies."""
        source, other = pair
        after = self.responses[other + (other >= source)]
        difference = self.responses[source] - after
        abrupt = after + np.repeat(before, self.channels, 1) * difference
        times, channels = np.arange(self.samples) + 0.5, difference.reshape(self.samples, -1).T
        step = np.stack([np.interp(self.middles, times, channel) for channel in channels], 1)
        turned = [step[:, ::-1] * [-1, 1]] if self.channels == 2 else []
        return abrupt, np.stack([step, *turned])

    def _transient(
        self, pair: tuple[int, ...], counts: np.ndarray, sums: np.ndarray, noise: Noise
    ) -> np.ndarray:
        """Weighted least squares, held near the last weights where the shots say little."""
        before, decays = self._timing()
        abrupt, directions = self._jump(pair, before)
        shapes = decays[None, ..., None] * directions[:, None, :, None]
        shapes = noise.whiten(shapes.reshape(-1, abrupt.shape[1])).reshape(-1, abrupt.size)
        normal = shapes * np.repeat(counts, abrupt.shape[1]) @ shapes.T + np.eye(len(shapes))
        residuals = noise.whiten(sums - counts[:, None] * abrupt).ravel()
        return np.linalg.solve(normal, shapes @ residuals + self.transients[pair])
