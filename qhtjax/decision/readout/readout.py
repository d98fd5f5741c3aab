"""A learnt readout, and how to learn one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
import tqdm
from scipy import special

from qhtjax.decision.likelihood_ratio import check_priors
from qhtjax.decision.readout.baselines import baselines
from qhtjax.decision.readout.comparison import METHODS, ReadoutErrors, compare
from qhtjax.decision.readout.learning import Blocks, learn
from qhtjax.decision.readout.scorer import Scorer
from qhtjax.decision.readout.shots import Format, as_shots
from qhtjax.engine.estimates import check_confidence
from qhtjax.status import enforce, python_integer, python_number

MOST_CLASSES = 16

_FEWEST_SHOTS = 10  # of each class, to learn from
_KEPT_NUMBERS, _KEPT_SHOTS, _TUNING_SHOTS = 2**24, 2**14, 2**17


class Readout(eqx.Module):
    """The result of `learn_readout`. Its methods take shots like those that it learnt from.

    Attributes:
        classes: The labels, sorted. Every axis over classes follows this order.
        responses: `(classes, samples, ...)`, the mean of a shot that stays in each class.
        noise_covariance: `(channels, channels)`, of one sample. Complex shots have I, then Q.
        noise_memory: How many earlier samples help to predict the noise; 0 if it is white.
        rates: `[from, to]`, of jumps during a shot, in the inverse of the unit of `dt`.
        preparation: `[label, state]`, the chance that a shot so labelled starts in that state.
        held_out: The errors on the shots that were kept back, or `None`.
    """

    classes: np.ndarray
    responses: np.ndarray
    noise_covariance: np.ndarray
    noise_memory: int
    rates: np.ndarray
    preparation: np.ndarray
    held_out: ReadoutErrors | None
    _format: Format = eqx.field(repr=False)
    _scorers: dict[str, Scorer] = eqx.field(repr=False)

    def log_likelihoods(self, shots: Any, *, progress: bool = True) -> np.ndarray:
        """`(shots, classes)`: ln P(shot | its state at the start), less that of the first class."""
        scores = self._scores(shots, METHODS[:1], progress)[0]
        return scores - scores[:, :1]

    def posterior(self, shots: Any, *, priors: Any = None, progress: bool = True) -> np.ndarray:
        """`(shots, classes)`: the chance that each shot started in each state."""
        logs = self._log_priors(priors)
        return special.softmax(self.log_likelihoods(shots, progress=progress) + logs, 1)

    def classify(
        self, shots: Any, *, method: str = METHODS[0], priors: Any = None, progress: bool = True
    ) -> np.ndarray:
        """A label for each shot, by "likelihood_ratio", "matched_filter" or "boxcar"."""
        if method not in METHODS:
            raise ValueError(f"`method` must be one of {', '.join(METHODS)}, not {method!r}.")
        if priors is not None and method != METHODS[0]:
            raise ValueError("Only the likelihood ratio takes `priors`.")
        logs = self._log_priors(priors)
        return self.classes[(self._scores(shots, (method,), progress)[0] + logs).argmax(1)]

    def errors(
        self, shots: Any, labels: Any, *, confidence: float = 0.95, progress: bool = True
    ) -> ReadoutErrors:
        """The confusion matrices of all three tests on other labelled shots."""
        shots = as_shots(shots)
        found, numbers = _as_labels(labels, shots)
        known = self.classes.tolist()
        if strange := [x for x in found.tolist() if x not in known]:
            raise ValueError(f"The label {strange[0]!r} is not among those learnt, {known}.")
        numbers = np.array([known.index(x) for x in found.tolist()])[numbers]
        return self._errors(shots, numbers, None, check_confidence(confidence), progress)

    def _errors(
        self, shots: Any, labels: np.ndarray, chosen: Any, confidence: float, progress: bool
    ) -> ReadoutErrors:
        decisions = self._scores(shots, METHODS, progress, chosen).argmax(2)
        return compare(dict(zip(METHODS, decisions, strict=True)), labels, self.classes, confidence)

    def _log_priors(self, priors: Any) -> np.ndarray:
        priors = np.asarray(enforce(*check_priors(priors, len(self.classes))), float)
        return np.log(priors, out=np.full(len(priors), -np.inf), where=priors > 0)

    def _scores(
        self, shots: Any, methods: tuple[str, ...], progress: bool, chosen: Any = None
    ) -> np.ndarray:
        self._format.check(shots := as_shots(shots))
        chosen = np.arange(shots.shape[0]) if chosen is None else chosen
        scores = np.empty((len(methods), len(chosen), len(self.classes)))
        with _bar(progress, " shots", len(chosen)) as bar:
            for place, rows in self._format.blocks(shots, chosen):
                scores[:, place] = [self._scorers[method](rows) for method in methods]
                bar.update(len(rows))
        return scores


def learn_readout(
    shots: Any,
    labels: Any,
    *,
    dt: float = 1.0,
    held_out: float = 0.5,
    jumps: bool = True,
    average: int = 1,
    confidence: float = 0.95,
    progress: bool = True,
) -> Readout:
    """Learn a likelihood-ratio test from labelled shots, and try it on some that are kept back.

    Args:
        shots: `(shots, samples)` or `(shots, samples, channels)`, real or complex, in any units.
        labels: The state in which each shot was prepared: numbers or names. Some may be wrong.
        dt: The time between samples. It only sets the unit of `.rates`.
        held_out: The share of each class that is kept back for `.held_out`. It may be 0.
        jumps: Whether the state may change during a shot, as by relaxation.
        average: Average so many neighbouring samples first.

    >>> labels = np.arange(2000) % 2
    >>> noise = np.random.default_rng(0).normal(size=(2000, 16, 2)) @ [1, 1j]
    >>> readout = learn_readout(noise + 0.5j * labels[:, None], labels)
    >>> print(f"{readout.held_out.likelihood_ratio.bayes_error.value:.1f}")  # Φ(-1)
    0.2
    >>> readout.classify(np.array([[0j] * 16, [0.5j] * 16])).tolist()
    [0, 1]
    """
    shots, average = as_shots(shots), python_integer(average, "average")
    dt, confidence = python_number(dt, "dt") * average, check_confidence(confidence)
    classes, labels = _as_labels(labels, shots)
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(f"`labels` must name 2 to {MOST_CLASSES} classes, not {len(classes):,}.")
    training, testing = _split(
        labels, classes, 0 if held_out == 0 else _share(held_out, "held_out")
    )
    form = Format.of(shots, average)
    form = form.standardised(shots, np.sort(training[:256]))

    def blocks(most: int) -> Blocks:
        chosen = np.sort(training[:most])

        def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            return ((rows, labels[chosen[place]]) for place, rows in form.blocks(shots, chosen))

        return read

    few = min(_KEPT_NUMBERS // (form.samples * form.channels), _KEPT_SHOTS)
    kept, every = list(blocks(few)()), blocks(len(training)) if len(training) > few else None
    with _bar(progress, " rounds") as bar:
        fit = learn(lambda: kept, every, len(classes), form.channels, bool(jumps), bar)
    scorers = baselines(fit, blocks(_TUNING_SHOTS * 2 // len(classes)))
    by_sample = fit.covariance.reshape((form.samples, form.channels) * 2)
    readout = Readout(
        classes,
        form.restore(fit.paths.responses),
        np.einsum("tatb,a,b->ab", by_sample, form.scale, form.scale) / form.samples,
        fit.noise.order,
        fit.paths.rate_matrix() / dt,
        fit.preparation,
        None,
        form,
        {METHODS[0]: fit.paths.scorer(fit.noise)} | scorers,
    )
    if not len(testing):
        return readout
    errors = readout._errors(shots, labels[testing], testing, confidence, progress)
    return dataclasses.replace(readout, held_out=errors)


def _split(labels: np.ndarray, classes: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Shots to learn from, in an order whose every start holds all classes; and the rest."""
    shuffled, training, testing = np.random.default_rng(0).permutation(len(labels)), [], []
    for number, name in enumerate(classes):
        own = shuffled[labels[shuffled] == number]
        kept_back = int(np.ceil(share * len(own)))
        if len(own) - kept_back < _FEWEST_SHOTS:
            raise ValueError(
                f"Class {name} has {len(own) - kept_back} shots to learn from, and needs "
                f"{_FEWEST_SHOTS}. Give more shots, or lower `held_out`."
            )
        testing.append(own[:kept_back])
        training.append(own[kept_back:])
    turns = np.argsort(np.concatenate([np.arange(len(own)) for own in training]), kind="stable")
    return np.concatenate(training)[turns], np.sort(np.concatenate(testing))


def _as_labels(labels: Any, shots: Any) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the number of each shot's."""
    labels = np.asarray(labels)
    if labels.shape != shots.shape[:1] or (labels != labels).any():
        raise ValueError(
            f"`labels` must hold one label, and no NaN, for each of the {shots.shape[0]:,} shots "
            f"on axis 0. Its shape is {labels.shape}."
        )
    return np.unique(labels, return_inverse=True)


def _share(value: Any, name: str) -> float:
    if not 0 < (value := python_number(value, name, positive=False)) < 1:
        raise ValueError(f"`{name}` must lie between 0 and 1, not {value:g}.")
    return value


def _bar(show: bool, unit: str, total: int | None = None) -> tqdm.tqdm:
    return tqdm.tqdm(total=total, unit=unit, delay=1, leave=False, disable=not show)
