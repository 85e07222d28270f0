"""Metrics as the few named figures, and the tables, that people read."""

from collections.abc import Mapping, Sequence
from typing import Any

_RATIOS = ("scatter", "ROC area")
_TITLES = {"trained": "Trained classes", "new": "New classes", "pairs": "Listed pairs"}


def figures(
    kind: str, metrics: Mapping[str, Any], brief: bool = False
) -> dict[str, float | None]:
    """The headline figures of one section of an evaluation."""
    if kind == "trained":
        result = {
            "accuracy": metrics["softmax"]["top1"],
            "nearest center": metrics["nearest_center"]["top1"],
        }
        if not brief:
            result["top-5"] = metrics["softmax"]["top5"]
            result["nearest 5 centers"] = metrics["nearest_center"]["top5"]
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
    lines = []
    for kind, metrics in sections.items():
        if kind == "pairs":
            size = f"{metrics['same_pairs'] + metrics['different_pairs']:,} pairs"
            size += f" in {len(metrics['folds'])} folds"
        else:
            size = f"{metrics['images']:,} images of {metrics['classes']:,} classes"
        spreads = {"accuracy": metrics.get("standard_error")}
        rows = [
            ["", name, show(name, value, spreads.get(name))]
            for name, value in figures(kind, metrics).items()
        ]
        if worst := metrics.get("most_confused"):
            text = (f"{p['true']} → {p['predicted']} ({p['count']})" for p in worst[:3])
            rows.append(["", "most confused", ", ".join(text)])
        lines += [f"{_TITLES[kind]}: {size}", _table(rows)]
    return "\n".join(lines)


def comparison_text(summary: Sequence[Mapping[str, Any]]) -> str:
    rows = [["lambda", *summary[0]["figures"]]]
    for entry in summary:
        cells = [show(k, v["mean"], v["std"]) for k, v in entry["figures"].items()]
        rows.append([f"{entry['lambda']:g}", *cells])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
