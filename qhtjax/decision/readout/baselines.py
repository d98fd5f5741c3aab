"""The boxcar and the matched filter, each with its best window and thresholds."""

from collections.abc import Iterator

import numpy as np

from qhtjax.decision.readout.learning import Blocks, Fit
from qhtjax.decision.readout.scorer import Scorer

_STOPS = np.geomspace(1, 1 / 32, 11)  # as shares of the shot
_STARTS = 0, 1 / 16, 1 / 8, 1 / 4, 1 / 2  # as shares of the stop


def baselines(fit: Fit, blocks: Blocks) -> dict[str, Scorer]:
    """Both go by each class's mean shot, which its jumps draw towards the others."""
    paths = fit.paths
    means = np.einsum("kp,kpd->kd", np.exp(paths.log_chances()), paths.means())
    stops = sorted({max(round(share * paths.samples), 1) for share in _STOPS}, reverse=True)
    families = {"matched_filter": _matched, "boxcar": _boxcars}
    return {
        name: _best(np.stack(list(family(fit, means, stops)), 1), means, blocks)
        for name, family in families.items()
    }


def _matched(fit: Fit, means: np.ndarray, stops: list[int]) -> Iterator[np.ndarray]:
    white = fit.noise.whiten(means)
    times = np.arange(white.shape[1]) // fit.noise.channels
    return (fit.noise.filters(white * (times < stop)) for stop in stops)


def _boxcars(fit: Fit, means: np.ndarray, stops: list[int]) -> Iterator[np.ndarray]:
    """A plain sum of each channel, and then the best direction in the plane of those sums."""
    times = np.arange(fit.paths.samples)
    for start, stop in sorted({(int(share * stop), stop) for stop in stops for share in _STARTS}):
        sums = np.kron((start <= times) & (times < stop), np.eye(fit.paths.channels))
        yield means @ sums.T @ np.linalg.pinv(sums @ fit.covariance @ sums.T) @ sums


def _best(filters: np.ndarray, means: np.ndarray, blocks: Blocks) -> Scorer:
    """Of `(classes, candidates, values)` filters, those that err least on the labelled shots."""
    own = np.einsum("kmd,kd->km", filters, means)
    bank = Scorer(filters, -own / 2)
    parts = [(bank.terms(rows).astype(np.float32), labels) for rows, labels in blocks()]
    scores, labels = map(np.concatenate, zip(*parts, strict=True))
    tuned = [_thresholds(scores[..., k], labels) for k in range(filters.shape[1])]
    # Among equals, as when none errs, the one that puts the classes furthest apart.
    apart = own.sum(0) - filters.sum(0) @ means.mean(0)
    best = min(range(len(tuned)), key=lambda k: (tuned[k][0], -apart[k]))
    return Scorer(filters[:, best, None], (bank.offsets[:, best] + tuned[best][1])[:, None])


def _thresholds(scores: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The least mean error of the classes, and the offsets that give it, found one by one."""
    weights, offsets = 1 / np.bincount(labels)[labels], np.zeros(scores.shape[1])
    for k in range(1, 2) if len(offsets) == 2 else range(len(offsets)):
        others = scores + np.where(np.arange(len(offsets)) == k, -np.inf, offsets)
        needed = others.max(1) - scores[:, k]  # the offset above which a shot goes to k
        order = np.argsort(needed)
        gains = weights * ((labels == k).astype(float) - (labels == others.argmax(1)))
        won = gains[order].cumsum()[:-1].argmax()
        offsets[k] = needed[order[won : won + 2]].mean()
    return round(weights[(scores + offsets).argmax(1) != labels].sum(), 12), offsets
