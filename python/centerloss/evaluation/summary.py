"""Metrics as the few named figures, and the tables, that people read."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

_RATIOS = ("scatter", "ROC area")
_ESCAPES = {
    code: ascii(chr(code))[1:-1]
    for code in (*range(32), ord("\\"), *range(127, 160), 0x2028, 0x2029)
}
HELD_OUT = {True: "", False: ", NOT HELD OUT", None: ", not known to be held out"}
_TITLES = {
    "trained": "Trained classes",
    "new": "New classes",
    "retrieval": "Retrieval",
    "pairs": "Listed pairs",
}


def figures(
    kind: str, metrics: Mapping[str, Any], brief: bool = False
) -> dict[str, float | None]:
    """The headline figures of one section of an evaluation, the main one first."""
    if kind == "trained":
        ways = [metrics[k] for k in ("softmax", "nearest_center") if k in metrics]
        names = [("accuracy", "top-5"), ("nearest center", "nearest 5 centers")]
        pairs = list(zip(names, ways, strict=False))
        result = {top1: way["top1"] for (top1, _), way in pairs}
        if not brief:
            result |= {top5: way["top5"] for (_, top5), way in pairs}
            result["balanced accuracy"] = ways[0]["balanced"]
    elif kind == "retrieval":
        ranks = (1,) if brief else (1, 5, 10)
        result = {"mAP": metrics["map"]}
        result |= {f"rank-{rank}": metrics[f"rank{rank}"] for rank in ranks}
        if not brief:
            result["MAP@R"] = metrics["map_at_r"]
    else:
        first = "rank1" if kind == "new" else "accuracy"
        result = {first.replace("1", "-1"): metrics[first]}
        if kind == "new" and not brief:
            recalls = list(metrics["recall_at"].items())[1:]  # The first is rank-1.
            result |= {f"Recall@{k}": value for k, value in recalls}
            result["MAP@R"] = metrics["map_at_r"]
        for point in metrics.get("tar_at_far", ()):
            result[f"TAR at FAR {point['far']:g}"] = point["tar"]
        if "auc" in metrics and not brief:
            result |= {"equal error rate": metrics["eer"], "ROC area": metrics["auc"]}
    if "scatter" in metrics:
        result["scatter"] = metrics["scatter"]
    return result


def show(name: str, value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "n/a"
    if name in _RATIOS:
        return f"{value:.4f}" + ("" if spread is None else f" ± {spread:.4f}")
    return f"{value:.2%}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def evaluation_text(sections: Mapping[str, Mapping[str, Any]]) -> str:
    first = next(iter(sections.values()))
    origin = first["computed_on"]
    lines = [
        f"{origin['data']}, with {origin['weights']} ({origin['weights_digest'][:8]})"
    ]
    for kind, metrics in sections.items():
        spreads = {"accuracy": metrics.get("standard_error")}
        rows = [
            ["", name, show(name, value, spreads.get(name))]
            for name, value in figures(kind, metrics).items()
        ]
        rows += [["", *note] for note in _notes(metrics)]
        title = _TITLES[kind] + HELD_OUT[metrics["held_out"]]
        by = "" if kind == "trained" else f", by {metrics['similarity']} similarity"
        lines += [f"{title}: {_size(kind, metrics)}{by}", table(rows)]
    lines += [f"Left out {why}: {count:,}" for why, count in first["left_out"].items()]
    return "\n".join(lines)


def _size(kind: str, metrics: Mapping[str, Any]) -> str:
    if kind == "pairs":
        pairs = metrics["same_pairs"] + metrics["different_pairs"]
        return f"{pairs:,} pairs in {len(metrics['folds'])} folds"
    if kind == "retrieval":
        cameras = f" from {metrics['cameras']} cameras" if metrics["cameras"] else ""
        images = f"{metrics['gallery_images']:,} images{cameras}"
        return f"{metrics['queries']:,} queries against {images}"
    return f"{metrics['images']:,} images of {metrics['classes']:,} classes"


def _notes(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if missing := metrics.get("images_without_camera"):
        which = (
            f"unknown for {missing:,} images" if metrics["cameras"] else "none known"
        )
        yield "cameras", f"{which}, so matches from a query's own camera count too"
    recalls = metrics.get("recall", {})
    if lowest := [
        n for n in heapq.nsmallest(3, recalls, recalls.get) if recalls[n] < 1
    ]:
        yield "lowest recall", field(", ".join(f"{n} {recalls[n]:.1%}" for n in lowest))
    if any(point["tar"] is None for point in metrics.get("tar_at_far", ())):
        strictest = f"{metrics['no_false_accept']['tar']:.2%}"
        support = f"these pairs support no FAR below {metrics['lowest_far']:.2g}"
        yield "TAR with no false accept", f"{strictest}; {support}"
    if worst := metrics.get("most_confused"):
        pairs = (f"{p['true']} → {p['predicted']} ({p['count']})" for p in worst[:3])
        yield "most confused", field(", ".join(pairs))
    if unknown := metrics.get("unknown"):
        rates = f"AUROC {unknown['auroc']:.4f}, {unknown['false_accepts']:.1%} accepted"
        which = f"{unknown['images']:,} images, by {unknown['score']}"
        yield "new classes as unknown", f"{rates} at 95% kept ({which})"
        if held := unknown.get("calibrated"):
            rates = f"{held['false_accepts']:.1%} accepted at {held['kept']:.1%} kept"
            yield "at the threshold", f"{held['threshold']:.4g}: {rates}"
    if (found := metrics.get("open_set")) and found["at"][0]["identified"] is not None:
        points = (
            f"{show('', point['identified'])} with {point['strangers_accepted']:.0%}"
            for point in found["at"]
            if point["identified"] is not None
        )
        among = f"among {found['enrolled']:,} enrolled from one image"
        yield "identified", f"{', '.join(points)} of strangers accepted, {among}"
    if held := metrics.get("calibrated"):
        text = f"{held['threshold']:.3f}: TAR {held['tar']:.2%}, FAR {held['far']:.2g}"
        if shared := held.get("calibration_images"):
            text += f" (it was calibrated on {shared:,} of these images)"
        yield "at the threshold", text
    for key, name in (
        ("queries_without_match", "queries with no match"),
        ("pairs_left_out", "pairs left out"),
        ("classes_with_trained_names", "trained names taken as new"),
    ):
        if metrics.get(key):
            yield name, f"{metrics[key]:,}"
    if set(metrics["trained_on"].values()) == {None}:
        yield (
            "trained on",
            "not known; the model's training images are not all recorded",
        )
        return
    images, classes = (
        "an unknown number" if count is None else f"{count:,}"
        for count in map(metrics["trained_on"].get, ("images", "classes"))
    )
    line = f"{images} of these images, and {classes} of their classes"
    if None in metrics["trained_on"].values():
        line += "; weights from elsewhere do not record what they were trained on"
    yield "trained on", line


def field(text: str) -> str:
    """`text` as one field of a line with tabs between its fields."""
    text = text.translate(_ESCAPES)
    # To a CSV reader, a quote at the start would join all up to the next quote.
    return rf"\x22{text[1:]}" if text.startswith('"') else text


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
