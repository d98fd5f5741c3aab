"""Time rescaling, which turns the clicks of a model that fits into a unit Poisson process."""

import equinox as eqx
import numpy as np

from qhtjax.engine.tuning import on_host
from qhtjax.inference.clicks.events import Timeline
from qhtjax.inference.clicks.filtering import Request, check_tags, see_precisely
from qhtjax.models.interface import AbstractModel
from qhtjax.records.tags import TimeTags
from qhtjax.status import enforce


class Rescaled(eqx.Module):
    """The result of `rescale`, in float64. After a forbidden click, all are NaN.

    Attributes:
        intervals: `(clicks + 1,)`, the total click rate integrated up to each click from the one
            before, and last up to the end. Under the model they are independent and Exp(1), though
            the end cuts the last short.
        chances: `(clicks, counters)`, the chance that each counter is the one to click.
        rates: `(clicks,)`, the total rate just before each click.
    """

    intervals: np.ndarray
    chances: np.ndarray
    rates: np.ndarray


def rescale(
    model: AbstractModel, tags: TimeTags, *, channel: int | None = None, progress: bool = True
) -> Rescaled:
    """Measure the time between clicks in units of the rate that `model` predicts from the past.

    With a `channel`, only its clicks are used, and the other counters are taken as unobserved.

    >>> import qhtjax as qht
    >>> source = qht.MarkovModel(rates=[[0]], initial=[1], click_rates=[2])
    >>> tags = qht.TimeTags(times=[0.5, 1.5], channels=0, duration=2, dead_time=0.25)
    >>> rescale(source, tags).intervals.round(4).tolist()
    [1.0, 1.5, 0.5]
    """
    check_tags([model], tags)
    if tags.batch_shape or not on_host(model, tags):
        raise ValueError("Rescale one record at a time, such as `tags[0]`, and outside `jit`.")
    timeline = Timeline.of(tags if channel is None else tags.select(channel))
    places = np.concatenate([timeline.clicks, timeline.end], 1)
    request = Request(places, ("before", "after"), True, None, channel, progress)
    found, status = see_precisely(model, timeline, request)
    enforce(None, status)

    before, after = (np.add(*found[x].log)[0] for x in request.moments)
    each = np.maximum(found["before"].rates[0], 0) * timeline.live(places, after=False)[0]
    each = np.where(np.isfinite(before)[:, None], each, np.nan)[:-1]
    rates = each.sum(1)
    with np.errstate(invalid="ignore"):
        intervals = np.maximum(np.r_[0, after[:-1]] - before, 0)
    return Rescaled(intervals, each / np.where(rates == 0, 1, rates)[:, None], rates)
