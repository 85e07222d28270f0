"""Ranking a gallery for each query, by the protocol of Market-1501."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from centerloss.errors import Error
from centerloss.metrics.arrays import Floats, Labels, blocks, inverse_lengths, unit
from centerloss.report import progress

CMC_RANKS = 50
SHOWN = 10
SCORES_AT_ONCE = 2**25


class Part(NamedTuple):
    """A negative label matches nothing, and a negative camera is no camera."""

    features: Floats
    labels: Labels
    cameras: Labels


@dataclass(frozen=True)
class Retrieval:
    """For each query. One with no match has a `first_match` of 0, and is not scored."""

    average_precision: Floats
    first_match: Labels  # Its rank, from 1.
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
            **{f"rank{rank}": cmc[rank - 1] for rank in (1, 5, 10)},
            "cmc": cmc,
        }


def retrieve(query: Part, gallery: Part) -> Retrieval:
    """Images of the query's own class from its own camera are passed over.

    In a tie the wrong image comes first.
    """
    count = len(query.labels)
    result = Retrieval(
        np.full(count, np.nan),
        np.zeros(count, np.int64),
        np.full((count, SHOWN), -1),
        np.full((count, SHOWN), -np.inf, np.float32),
    )
    order = np.argsort(gallery.labels, kind="stable")
    starts = np.searchsorted(gallery.labels[order], query.labels)
    ends = np.searchsorted(gallery.labels[order], query.labels, side="right")
    ends[query.labels < 0] = 0
    factors = inverse_lengths(gallery.features)
    size = min(count, SCORES_AT_ONCE // len(order) + 1)
    buffer = np.empty((size, len(order)), np.float32)
    with progress("ranking", count, "query") as bar:
        for part in blocks(count, size):
            features = unit(query.features[part])
            block = np.matmul(features, gallery.features.T, out=buffer[: len(features)])
            for row, scores in enumerate(block, part.start):
                own, camera = order[starts[row] : ends[row]], query.cameras[row]
                scores *= factors
                if camera >= 0:
                    same_view = gallery.cameras[own] == camera
                    scores[own[same_view]] = -np.inf
                    own = own[~same_view]
                _rank(scores, own, result, row)
            bar.update(len(block))
    if not result.first_match.any():
        raise Error(
            "no query has an image of its class in the gallery, from another camera"
        )
    return result


def _rank(scores: Floats, matches: Labels, result: Retrieval, row: int) -> None:
    # Only what can come before a match or be shown is sorted, not the whole gallery.
    sample = np.sort(scores[:: len(scores) // 1024 + 1])[-SHOWN:][0]
    floor = max(min(sample, scores[matches].min(initial=np.inf)), -2)
    ahead = np.flatnonzero(scores >= floor)
    values = np.sort(scores[ahead])
    if len(matches):
        own = np.sort(scores[matches])[::-1]
        found = np.arange(1, len(own) + 1)
        as_good = len(values) - np.searchsorted(values, own)
        ranks = found + as_good - np.searchsorted(-own, -own, side="right")
        result.average_precision[row] = np.mean(found / ranks)
        result.first_match[row] = ranks[0]
    best = ahead[scores[ahead] >= values[-SHOWN:].min(initial=np.inf)]
    best = best[np.lexsort((np.isin(best, matches), -scores[best]))][:SHOWN]
    result.nearest[row, : len(best)] = best
    result.similarity[row, : len(best)] = scores[best]
