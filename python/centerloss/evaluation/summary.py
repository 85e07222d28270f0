"""Metrics as the few named figures, and the tables, that people read."""

from collections.abc import Iterator, Mapping
from typing import Any

_RATIOS = ("scatter", "ROC area")
_ESCAPES = {
    code: ascii(chr(code))[1:-1]
    for code in (*range(32), ord("\\"), *range(127, 160), 0x2028, 0x2029)
}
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
    elif kind == "retrieval":
        ranks = (1,) if brief else (1, 5, 10)
        result = {"mAP": metrics["map"]}
        result |= {f"rank-{rank}": metrics[f"rank{rank}"] for rank in ranks}
    else:
        first = "rank1" if kind == "new" else "accuracy"
        result = {first.replace("1", "-1"): metrics[first]}
        for point in metrics["tar_at_far"]:
            result[f"TAR at FAR {point['far']:g}"] = point["tar"]
        if not brief:
            result["ROC area"] = metrics["auc"]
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
        f"{origin['data']}, with {origin['weights']} ({origin['weights_digest'][:8]}), "
        f"by {first['similarity']} similarity"
    ]
    for kind, metrics in sections.items():
        spreads = {"accuracy": metrics.get("standard_error")}
        rows = [
            ["", name, show(name, value, spreads.get(name))]
            for name, value in figures(kind, metrics).items()
        ]
        rows += [["", *note] for note in _notes(metrics)]
        title = _TITLES[kind] + (", NOT HELD OUT" * (metrics["held_out"] is False))
        lines += [f"{title}: {_size(kind, metrics)}", table(rows)]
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
    if worst := metrics.get("most_confused"):
        pairs = (f"{p['true']} → {p['predicted']} ({p['count']})" for p in worst[:3])
        yield "most confused", field(", ".join(pairs))
    if (found := metrics.get("open_set")) and found["at"][0]["identified"] is not None:
        rates = (
            f"{show('', point['identified'])} with {point['strangers_accepted']:.0%}"
            for point in found["at"]
        )
        among = f"among {found['enrolled']:,} enrolled from one image"
        yield "identified", f"{', '.join(rates)} of strangers accepted, {among}"
    if held := metrics.get("calibrated"):
        text = f"{held['threshold']:.3f}: TAR {held['tar']:.2%}, FAR {held['far']:.2g}"
        if shared := held["calibration_images"]:
            text += f" (it was calibrated on {shared:,} of these images)"
        yield "at the threshold", text
    for key, name in (
        ("queries_without_match", "queries with no match"),
        ("pairs_left_out", "pairs left out"),
        ("classes_with_trained_names", "trained names taken as new"),
    ):
        if metrics.get(key):
            yield name, f"{metrics[key]:,}"
    images, classes = metrics["trained_on"]["images"], metrics["trained_on"]["classes"]
    known = "an unknown number" if images is None else f"{images:,}"
    yield "trained on", f"{known} of these images, and {classes:,} of their classes"


def field(text: str) -> str:
    """`text` as one field of a line with tabs between its fields."""
    text = text.translate(_ESCAPES)
    # To a CSV reader, a quote at the start would join all up to the next quote.
    return rf"\x22{text[1:]}" if text.startswith('"') else text


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
