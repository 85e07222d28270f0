"""Ranking a gallery for each query, by the protocol of Market-1501."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from centerloss.errors import Error
from centerloss.metrics.arrays import Floats, Labels, blocks, inverse_lengths, unit
from centerloss.report import progress

CMC_RANKS = 50
RECALL_AT = (1, 2, 4, 8)
SHOWN = 10
SCORES_AT_ONCE = 2**24
_SAMPLED = 4096  # Scores of each query, to find how low the best ones reach.
_SAME_PRECISION = 1e-4  # Rounding may move a query's average precision this far.


class Part(NamedTuple):
    """A negative label matches nothing, and a negative camera is no camera."""

    features: Floats
    labels: Labels
    cameras: Labels


@dataclass(frozen=True)
class Retrieval:
    """For each query. One with no match has a `first_match` of 0, and is not scored."""

    average_precision: Floats  # NaN unless the whole gallery was ranked.
    precision_at_r: Floats  # Its average over the first R ranks, for R matches.
    first_match: Labels  # Its rank, from 1.
    match: Labels  # That match's row in the gallery,
    match_similarity: Floats  # and its similarity.
    nearest: Labels  # The gallery's best few rows, best first, and then -1.
    similarity: Floats  # Of those.

    def summary(self) -> dict[str, Any]:
        scored = self.first_match > 0
        ranks = self.first_match[scored]
        cmc = [float(np.mean(ranks <= rank)) for rank in range(1, CMC_RANKS + 1)]
        return {
            "queries": len(ranks),
            "queries_without_match": int((~scored).sum()),
            "map": float(self.average_precision[scored].mean()),
            "map_at_r": float(self.precision_at_r[scored].mean()),
            **{f"rank{rank}": cmc[rank - 1] for rank in (1, 5, 10)},
            "recall_at": {str(k): cmc[k - 1] for k in RECALL_AT},
            "cmc": cmc,
        }


def retrieve(query: Part, gallery: Part, whole: bool = True) -> Retrieval:
    """Images of the query's own class from its own camera are passed over.

    In a tie the wrong image comes first. Without `whole` there is no average
    precision, which takes sorting the gallery down to the worst match.
    """
    count = len(query.labels)
    result = Retrieval(
        np.full(count, np.nan),
        np.full(count, np.nan),
        np.zeros(count, np.int64),
        np.full(count, -1),
        np.full(count, -np.inf, np.float32),
        np.full((count, SHOWN), -1),
        np.full((count, SHOWN), -np.inf, np.float32),
    )
    order = np.argsort(gallery.labels, kind="stable")
    starts = np.searchsorted(gallery.labels[order], query.labels)
    ends = np.searchsorted(gallery.labels[order], query.labels, side="right")
    ends[query.labels < 0] = 0
    rows = np.arange(count)
    # Queries whose ranks hang on float32's rounding are ranked again in float64.
    for dtype in np.float32, np.float64:
        rounding = float(np.finfo(dtype).eps) * (2 + gallery.features.shape[1] ** 0.25)
        unsure = []
        for row, scores in _cosines(query.features, rows, gallery.features, dtype):
            own, camera = order[starts[row] : ends[row]], query.cameras[row]
            if camera >= 0:
                same_view = gallery.cameras[own] == camera
                scores[own[same_view]] = -np.inf
                own = own[~same_view]
            if not _rank(scores, own, rounding, whole, result, row):
                unsure.append(row)
        rows = np.array(unsure, np.int64)
    if not result.first_match.any():
        raise Error(
            "no query has an image of its class in the gallery, from another camera"
        )
    return result


def leave_one_out(features: Floats, labels: Labels) -> Retrieval:
    """Each row as a query against all the others."""
    everything = Part(features, labels, np.arange(len(labels)))
    return retrieve(everything, everything, whole=False)


def _cosines(
    queries: Floats, rows: Labels, gallery: Floats, dtype: Any
) -> Iterator[tuple[int, Floats]]:
    """Each of `rows`, and its cosines with the gallery, valid until the next."""
    if not len(rows):
        return
    size = min(len(rows), SCORES_AT_ONCE * 4 // dtype().nbytes // len(gallery) + 1)
    buffer = np.empty((size, len(gallery)), dtype)
    factors = inverse_lengths(gallery, dtype)
    with progress("ranking", len(rows), "query") as bar:
        for part in blocks(len(rows), size):
            features = unit(queries[rows[part]], dtype)
            block = buffer[: len(features)]
            for some in blocks(len(gallery), 16384):
                columns = np.asarray(gallery[some], dtype).T
                np.matmul(features, columns, out=block[:, some])
            for row, scores in zip(rows[part].tolist(), block, strict=True):
                scores *= factors
                yield row, scores
            bar.update(len(block))


def _rank(
    scores: Floats,
    matches: Labels,
    rounding: float,
    whole: bool,
    result: Retrieval,
    row: int,
) -> bool:
    """Fill in `row` of `result`. False if `rounding` could change its figures."""
    # Only what can count or be shown is sorted, not the whole gallery.
    count, own = len(matches), scores[matches]
    depth = max(SHOWN, count)
    sample = np.sort(scores[:: len(scores) // max(_SAMPLED, 4 * depth) + 1])
    floor = sample[-depth:][0]
    if count:
        best = own.argmax()
        result.match[row], result.match_similarity[row] = matches[best], own[best]
        own = np.sort(own)[::-1]
        floor = min(floor, own[-1 if whole else 0])
    ahead = (scores >= max(floor - rounding, -2)).nonzero()[0]
    values = scores[ahead]
    rising = np.sort(values)
    shown = ahead[values >= rising[-SHOWN:].min(initial=np.inf)]
    shown = shown[np.argsort(-scores[shown], kind="stable")[:SHOWN]]
    sure = True
    if count:
        own = own[own >= floor]
        found = np.arange(1, len(own) + 1)
        # The ranks if every near tie is lost, and if every one is won.
        bounds = np.add.outer(np.array([-rounding, rounding], own.dtype), own)
        above = len(rising) - rising.searchsorted(bounds)
        own_above = len(own) - own[::-1].searchsorted(bounds)
        ranks = found + above - own_above
        precisions = found / ranks
        at_r = (precisions * (ranks <= count)).sum(axis=1) / count
        means = precisions.mean(axis=1) if whole else at_r
        first, first_if_won = ranks[:, 0].tolist()
        sure = first == first_if_won or first_if_won > CMC_RANKS
        sure &= max(at_r[1] - at_r[0], means[1] - means[0]) < _SAME_PRECISION
        result.first_match[row], result.precision_at_r[row] = first, at_r[0]
        if whole:
            result.average_precision[row] = means[0]
        if first != first_if_won:  # A tie, so the wrong images are shown first.
            tied = scores[ahead] - 2 * rounding * np.isin(ahead, matches)
            shown = ahead[np.argsort(-tied, kind="stable")[:SHOWN]]
    result.nearest[row, : len(shown)] = shown
    result.similarity[row, : len(shown)] = scores[shown]
    return sure
