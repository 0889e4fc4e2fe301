"""Moving centroids so that searches probe the partitions that hold hubs.

K-means does not see hubs, so whether their partitions are probed early is luck. Here the centroids
climb the gradient of a smoothed

    share of neighbours in probed partitions - share of rows in probed partitions.

The second term keeps recall from being bought with larger partitions.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.screening import unit_rows
from lance_cuvs.training.hubs import (
    FARTHEST,
    HELD_OUT,
    MOST_MOVED,
    MOST_PROBES,
    SCORES_PER_BLOCK,
    Singles,
    Votes,
    biases_of,
    narrowed,
)

_LEAST_THIN_GAIN = 0.1
"""The least gain that counts in a thin poll. Its neighbours are not the table's: a gain of 0.02
for them has lost 0.04."""
_STEPS, _STRIDE, _MOMENTUM = 30, 0.8, 0.7
_ASSIGNING, _PROBING = 0.15, 0.3
"""The softness of assigning and of probing: like the stride, in standard deviations of a row's
scores."""
_CROWDED, _OVERSIZED = 3.5, 4.5
"""The sizes at which a partition is penalised and refused, as multiples of the mean. Both are
short of where `repair` would break it up."""
_GAUGING_POINTS = 256


def favour_hubs(centroids: NDArray[np.float64], votes: Votes) -> NDArray[np.float64] | None:
    """Return centroids with which searches find more hubs, or None if the ascent finds none."""
    narrow = narrowed(centroids, votes.centre, votes.scale)
    ascent = _Ascent(votes.rows, votes.choices, narrow, votes.by_dot)
    if (climbed := ascent.climb(_LEAST_THIN_GAIN * votes.is_thin)) is None:
        return None
    centroids = centroids.copy()
    centroids[ascent.moved] = climbed.astype(np.float64) / votes.scale + votes.centre
    return centroids


def share_found(centroids: NDArray[np.float64], votes: Votes) -> float:
    """Return the share of the held-out voters' neighbours that lie in partitions they probe."""
    narrow = narrowed(centroids, votes.centre, votes.scale)
    biases, found = biases_of(narrow, votes.by_dot), []
    held_out, probes = np.arange(0, len(votes.choices), HELD_OUT), _probes_among(len(narrow))
    for block in slices(len(held_out), max(SCORES_PER_BLOCK // len(narrow), 16)):
        scores = votes.rows[held_out[block]] @ narrow.T + biases
        for choices in votes.choices[held_out[block]].T:
            homes = (votes.rows[choices] @ narrow.T + biases).argmax(axis=1, keepdims=True)
            found.append((scores > np.take_along_axis(scores, homes, 1)).sum(axis=1) < probes)
    return float(np.concatenate(found).mean())


def _probes_among(num_partitions: int) -> int:
    return min(max(num_partitions // 8, 1), MOST_PROBES)


@dataclass(frozen=True)
class _Outcome:
    found: float
    scanned: float
    """The objective's two terms, unsmoothed, for the held-out voters."""
    is_oversized: bool
    slopes: Singles
    """The smoothed objective's gradient by each score, `(points, moved)`."""


class _Ascent:
    """A gradient ascent of the centroids. Its points are the voters, then the rows they chose.

    Only the partitions with the most votes move. A point's best scores among the others are kept,
    so that a step costs the same however many partitions there are.
    """

    def __init__(
        self, rows: Singles, choices: NDArray[np.intp], centroids: Singles, by_dot: bool
    ) -> None:
        self._voters, self._by_dot, self._count = len(choices), by_dot, len(centroids)
        self._probes = _probes_among(self._count)
        involved = np.union1d(np.arange(self._voters), choices)
        self._points, self._choices = rows[involved], involved.searchsorted(choices)
        self._held_out = np.arange(self._voters) % HELD_OUT == 0

        blocks = list(slices(len(self._points), max(SCORES_PER_BLOCK // self._count, 64)))
        biases = biases_of(centroids, by_dot)
        homes = np.concatenate(
            [(self._points[block] @ centroids.T + biases).argmax(axis=1) for block in blocks]
        )
        votes = np.bincount(homes[self._choices].ravel(), minlength=self._count)
        self.moved = np.argsort(-votes, kind="stable")[:MOST_MOVED]
        self._start = centroids[self.moved]

        kept = min(self._probes + 1, self._count)
        self._spreads = np.empty((len(self._points), 1), np.float32)
        self._fixed = np.empty((len(self._points), kept), np.float32)
        fixed_homes = np.empty(len(self._points), np.intp)
        for block in blocks:
            scores = self._points[block] @ centroids.T + biases
            low, high = np.quantile(scores[:, :256], [0.16, 0.84], axis=1)  # outliers aside
            self._spreads[block, 0] = (high - low) / 2
            scores[:, self.moved] = -(FARTHEST**4)
            self._fixed[block] = np.partition(scores, -kept, axis=1)[:, -kept:]
            fixed_homes[block] = scores.argmax(axis=1)
        self._spreads += 1e-3 * np.median(self._spreads) + 1e-6
        self._fixed_scores = np.stack(
            [
                np.vecdot(self._points[: self._voters], centroids[each]) + biases[each]
                for each in fixed_homes[self._choices].T
            ],
            axis=1,
        )
        """Each voter's score for the fixed partition that each of its choices would fall to."""

    def climb(self, least_gain: float) -> Singles | None:
        """Return the best place for the moved centroids, or None if that is where they were."""
        centroids, best, velocity = self._start, None, np.zeros_like(self._start)
        outcome = self._outcome(centroids)
        found, record = outcome.found + least_gain, outcome.found - outcome.scanned
        typical: Floats = np.zeros(len(centroids), np.float32)
        for stride in np.linspace(_STRIDE, 0, _STEPS, endpoint=False).tolist():
            gradient = outcome.slopes.T @ self._points
            if self._by_dot:
                gradient -= centroids * np.vecdot(gradient, centroids)[:, None]
            else:
                gradient -= centroids * outcome.slopes.sum(axis=0)[:, None]
            velocity = _MOMENTUM * velocity + (1 - _MOMENTUM) * gradient
            effects = self._effects(gradient, centroids)
            typical = np.maximum(0.9 * typical, (effects + effects.max()) / 2) + 1e-30
            centroids = centroids + stride * velocity / typical[:, None]
            if self._by_dot:
                centroids = unit_rows(centroids).astype(np.float32)
            outcome = self._outcome(centroids)
            is_better = outcome.found > found and outcome.found - outcome.scanned > record
            if is_better and not outcome.is_oversized:
                record, best = outcome.found - outcome.scanned, centroids
        return best

    def _effects(self, steps: Singles, centroids: Singles) -> Singles:
        """Measure how much each centroid's step would change its scores."""
        changes = self._points[:_GAUGING_POINTS] @ steps.T
        if not self._by_dot:
            changes -= np.vecdot(steps, centroids)
        return np.asarray(np.abs(changes / self._spreads[:_GAUGING_POINTS]).mean(axis=0))

    def _outcome(self, centroids: Singles) -> _Outcome:
        voters, choices, spreads = self._voters, self._choices, self._spreads
        scores = self._points @ centroids.T + biases_of(centroids, self._by_dot)
        # One more column stands for all the fixed partitions.
        options = np.hstack([scores, self._fixed.max(axis=1, keepdims=True)])
        ranked = np.sort(np.hstack([scores[:voters], self._fixed[:voters]]), axis=1)
        cut = (ranked[:, -self._probes, None] + ranked[:, -self._probes - 1, None]) / 2
        leads, fixed_leads = scores[:voters] - cut, self._fixed_scores - cut
        terms = self._terms(options.argmax(axis=1), leads > 0, fixed_leads > 0)

        with np.errstate(over="ignore"):
            shares = (options - options.max(axis=1, keepdims=True)) / (_ASSIGNING * spreads)
        shares = np.exp(shares.clip(min=-30))
        shares /= shares.sum(axis=1, keepdims=True)
        probed, steepness = _soft_step(leads / (_PROBING * spreads[:voters]))
        fixed_probed, _ = _soft_step(fixed_leads / (_PROBING * spreads[:voters]))
        sizes, learners = shares[:voters, :-1].mean(axis=0), ~self._held_out[:, None]

        # What a probe of each partition is worth to a voter, beside the probe that it would oust.
        gains = shares[choices, :-1].mean(axis=1) - sizes
        gains -= (np.vecdot(steepness, gains) / steepness.sum(axis=1))[:, None]
        # What a place in each partition is worth to a point.
        values = np.zeros_like(shares)
        for choice, fixed in zip(choices.T, fixed_probed.T, strict=True):
            each = np.column_stack([probed, fixed]) * learners / choices.shape[1]
            np.add.at(values, choice, each)
        crowding = np.maximum(sizes * self._count - _CROWDED, 0)
        costs = np.r_[probed.mean(axis=0) + crowding, self._probes / self._count]
        values[:voters] -= costs.astype(np.float32) * learners

        slopes = (shares * (values - np.vecdot(shares, values)[:, None]))[:, :-1] / _ASSIGNING
        slopes[:voters] += steepness * gains * learners / _PROBING
        return _Outcome(*terms, slopes / spreads)

    def _terms(
        self, homes: NDArray[np.intp], probed: NDArray[np.bool_], fixed_probed: NDArray[np.bool_]
    ) -> tuple[float, float, bool]:
        moved, wanted = len(self.moved), homes[self._choices]
        found = np.take_along_axis(probed, wanted.clip(max=moved - 1), axis=1)
        found = np.where(wanted < moved, found, fixed_probed)[self._held_out]
        sizes = np.bincount(homes[: self._voters], minlength=moved)[:moved] / self._voters
        # Each of these probes takes the place of one of mean size.
        scanned = probed.mean(axis=0) @ (sizes - 1 / self._count)
        chance = 2 * np.sqrt(sizes.max() / self._voters)
        is_oversized = (sizes.max() - chance) * self._count > _OVERSIZED
        return float(found.mean()), float(scanned), bool(is_oversized)


def _soft_step(values: Singles) -> tuple[Singles, Singles]:
    """Return a smooth step from 0 to 1, and its slope. Long tails still pull a far partition."""
    damping = 1 / (2 + np.abs(values).clip(max=FARTHEST))
    return (1 + values.clip(-FARTHEST, FARTHEST) * damping) / 2, damping * damping
