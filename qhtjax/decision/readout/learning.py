"""Learning responses, noise, jumps and preparation errors together, by the EM method."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tqdm

from qhtjax.decision.readout.jumps import Paths, jump_edges, ring_times
from qhtjax.decision.readout.noise import Noise, fit_noise, orders_up_to

Blocks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]  # of rows, and their classes

_EARLY_ORDER = 8  # a longer memory would at first take the jumps for noise
_FIRST_JUMPS, _FIRST_ERRORS = 0.05, 0.02  # the chances in a shot with which the search starts
_MOST_ROUNDS, _MOST_LATE_ROUNDS = 25, 8
_SETTLED = 0.01, 0.5  # a change in the shots on each kind of path: relative, and absolute


class Fit(NamedTuple):
    """`preparation[label, state]` is the chance that a shot so labelled starts in that state."""

    paths: Paths
    noise: Noise
    preparation: np.ndarray
    covariance: np.ndarray


class _Moments(NamedTuple):
    """Each class's number of shots and their sum, and the sum of all outer products."""

    counts: np.ndarray
    sums: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, blocks: Blocks, classes: int) -> "_Moments":
        totals: list = [0, 0, 0]
        for rows, labels in blocks():
            members = np.eye(classes)[labels]
            totals[0] += members.sum(0)
            totals[1] += members.T @ rows
            totals[2] += rows.T @ rows
        return cls(*totals)

    def covariance(self, counts: np.ndarray, sums: np.ndarray, means: np.ndarray) -> np.ndarray:
        """About the `means` of paths, which `counts` shots with these `sums` took."""
        sums, means = (x.reshape(counts.size, -1) for x in (sums, means))
        cross = means.T @ (sums - counts.reshape(-1, 1) * means / 2)
        return (self.products - cross - cross.T) / self.counts.sum()


class _Assignment(NamedTuple):
    """The shots shared out over the paths, in proportion to their posteriors."""

    counts: np.ndarray  # (classes, paths)
    sums: np.ndarray
    starts: np.ndarray  # [label, state]
    log_likelihood: float  # but for terms that depend on the noise alone

    @property
    def tallies(self) -> np.ndarray:
        return np.append(self.starts, self.counts[:, 1:].sum(1))


def learn(
    few: Blocks, every: Blocks | None, classes: int, channels: int, jumps: bool, bar: tqdm.tqdm
) -> Fit:
    """Most rounds use only a `few` shots. The last use `every` shot, if there are more."""
    moments = _Moments.of(few, classes)
    samples = len(moments.products) // channels
    fit = _start(moments, channels, jump_edges(samples, classes) if jumps else np.zeros(1))
    if jumps:
        rings = None, *range(0, len(ring_times(samples)), 2)
        fits = [fit._replace(paths=fit.paths.ringing(ring)) for ring in rings]
        fit = max(fits, key=lambda fit: _assign(fit, few).log_likelihood)
    fit = _iterate(fit, few, moments, min(_EARLY_ORDER, samples - 1), _MOST_ROUNDS, bar)
    if every is not None:
        moments = _Moments.of(every, classes)
    return _iterate(fit, every or few, moments, samples - 1, _MOST_LATE_ROUNDS, bar)


def _start(moments: _Moments, channels: int, edges: np.ndarray) -> Fit:
    counts, sums, _ = moments
    classes, samples, means = len(counts), sums.shape[1] // channels, sums / counts[:, None]
    covariance = moments.covariance(counts, sums, means)
    orders = orders_up_to(min(_EARLY_ORDER, samples - 1))
    noise = fit_noise(covariance, round(counts.sum()), channels, orders)
    rates = np.full((classes, classes - 1), _FIRST_JUMPS / samples / (classes - 1))
    paths = Paths(noise.smooth(means, counts), rates, np.zeros(0), edges, channels).ringing(None)
    preparation = (1 - _FIRST_ERRORS) * np.eye(classes) + _FIRST_ERRORS / classes
    return Fit(paths, noise, preparation, covariance)


def _iterate(
    fit: Fit, blocks: Blocks, moments: _Moments, order: int, rounds: int, bar: tqdm.tqdm
) -> Fit:
    tallies, orders = np.array(math.inf), orders_up_to(order)
    for done in range(rounds):
        found = _assign(fit, blocks)
        paths = fit.paths.refitted(found.counts, found.sums, fit.noise)
        covariance = moments.covariance(found.counts, found.sums, paths.means())
        noise = fit_noise(covariance, round(moments.counts.sum()), paths.channels, orders)
        starts = found.starts + 0.5
        fit = Fit(paths, noise, starts / starts.sum(1, keepdims=True), covariance)
        bar.update()
        if done and np.allclose(tallies, found.tallies, *_SETTLED):
            break
        tallies, orders = found.tallies, orders_up_to(max(noise.order, min(order, _EARLY_ORDER)))
    return fit


def _assign(fit: Fit, blocks: Blocks) -> _Assignment:
    scorer, classes = fit.paths.scorer(fit.noise), len(fit.preparation)
    counts, sums = np.zeros(scorer.offsets.shape), np.zeros(scorer.filters.shape)
    starts, log_likelihood = np.zeros((classes, classes)), 0.0
    for rows, labels in blocks():
        terms = scorer.terms(rows) + np.log(fit.preparation)[labels, :, None]
        peaks = terms.max((1, 2), keepdims=True)
        shares = np.exp(np.maximum(terms - peaks, -200))  # subnormal numbers are slow
        totals = shares.sum((1, 2), keepdims=True)
        shares /= totals
        counts += shares.sum(0)
        sums += np.tensordot(shares, rows, (0, 0))
        starts += np.eye(classes)[labels].T @ shares.sum(2)
        log_likelihood += float(np.sum(peaks + np.log(totals)))
    return _Assignment(counts, sums, starts, log_likelihood)
