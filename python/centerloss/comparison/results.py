"""Scoring a comparison's runs, and its table, CSV files and figures."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from centerloss import objectives
from centerloss.data.dataset import Dataset
from centerloss.errors import Error, NotFinite
from centerloss.evaluation.scoring import Scorer, Scores
from centerloss.evaluation.summary import figures, show
from centerloss.files import write_csv, write_json
from centerloss.inference.model import Model
from centerloss.metrics.verification import FARS
from centerloss.plots.curves import draw_sweep
from centerloss.plots.features import Cloud, draw_features
from centerloss.plots.scores import draw_roc
from centerloss.report import log

_PDF = (".pdf",)
FILES = (
    *("metrics.json", "runs.csv", "summary.csv"),
    *(f"{n}.{end}" for n in ("metrics", "features", "roc") for end in ("png", "pdf")),
)
_PREFERRED_FAR, _SCATTER = "TAR at FAR 0.001", "scatter"
Figures = dict[str, float | None]


@dataclass(frozen=True)
class Variant:
    """A row of the table."""

    loss: str
    weight: float  # Lambda.

    def settings(self, seed: int) -> dict[str, Any]:
        return {"loss": self.loss, "loss_weight": self.weight, "seed": seed}

    def folder(self, seed: int) -> str:
        words = [self.loss.replace(":", "_")] * (self.loss != objectives.DEFAULT)
        words += [f"lambda-{self.weight:.10g}"] * objectives.uses_lambda(self.loss)
        return "-".join([*words, f"seed-{seed}"])

    @property
    def title(self) -> str:
        return objectives.title(self.loss, self.weight)


class Results:
    def __init__(self, parts: dict[str, Dataset], same_classes: bool) -> None:
        self._same = same_classes
        _, self._part, *gallery = parts
        self._scored = parts[self._part].source()
        self._gallery = parts["gallery"].source() if gallery else None
        self._runs: list[dict[str, Any]] = []
        # Each seed's figures, or None where it diverged.
        self._figures: dict[Variant, dict[int, Figures | None]] = {}
        # From each variant's first seed.
        self._clouds: dict[Variant, tuple[int, Cloud]] = {}
        self._rocs: dict[str, Any] = {}
        self._about: dict[str, Any] = {}

    def add(self, variant: Variant, seed: int, model: Model | None) -> None:
        """`model` is None for a run that diverged."""
        run = {"run": variant.folder(seed), "loss": variant.loss}
        self._runs.append(run | {"lambda": variant.weight, "seed": int(seed)})
        self._figures.setdefault(variant, {})[seed] = None
        try:
            scores = model and self._score(model)
        except NotFinite as error:  # The last step may be the one that overflows.
            log.warning("%s", error)
            scores = None
        if not scores:
            self._runs[-1]["diverged"] = True
            return
        self._runs[-1] |= scores.metrics
        kind, section = max(scores.metrics.items(), key=lambda s: s[1].get("images", 0))
        if kind == "trained":  # With no classifier, accuracy is by the centers too.
            section = {"softmax": section["nearest_center"]} | section
        self._figures[variant][seed] = figures(kind, section, brief=True)
        self._about = {"part": self._part, "data": self._scored.name, "kind": kind}
        self._about |= {key: section[key] for key in ("held_out", "left_out")}
        if kind in scores.clouds:
            self._clouds.setdefault(variant, (seed, scores.clouds[kind]))
        if "roc" in section:
            self._rocs.setdefault(variant.title, section["roc"])

    def _score(self, model: Model) -> Scores:
        scorer = Scorer(model, FARS, self._same)
        if self._gallery is None:
            return scorer.classes(self._scored)
        return scorer.retrieval(self._scored, self._gallery)

    def write(self, out: Path, may_choose: bool) -> dict[str, Any]:
        """Write `FILES`, and return what metrics.json holds.

        It names a winner only if the scored part is one to choose by.
        """
        done = [
            run for seeds in self._figures.values() for run in seeds.values() if run
        ]
        if not done:
            raise Error("every run diverged; try a smaller --rate in another --out")
        names = list(done[0])
        rows = {variant: self._row(variant, names) for variant in self._figures}
        result = {
            "scored": self._about,
            "summary": [*rows.values()],
            "winner": _winner([*rows.values()], names[0]) if may_choose else None,
            "runs": self._runs,
        }
        write_json(out / "metrics.json", result)
        self._write_tables(out, names, result["summary"])

        # Scatter gets no panel: it improves as a model collapses.
        known = [n for n in names if done[0][n] is not None and n != _SCATTER]
        second = [_PREFERRED_FAR] if _PREFERRED_FAR in known else known[1:2]
        self._draw_sweep(out / "metrics.png", [*known[:1], *second])
        shown = [*known[:1], *{_SCATTER}.intersection(names)]
        clouds = {
            f"{variant.title}\n{_caption(rows[variant], shown, seed)}": cloud
            for variant, (seed, cloud) in self._clouds.items()
        }
        if clouds:
            draw_features(out / "features.png", clouds, _PDF)
        if self._rocs:
            draw_roc(out / "roc.png", self._rocs, _PDF)
        return result

    def _values(self, variant: Variant, name: str) -> list[float]:
        runs = filter(None, self._figures[variant].values())
        return [value for run in runs if (value := run[name]) is not None]

    def _row(self, variant: Variant, names: list[str]) -> dict[str, Any]:
        """Each figure's mean and sample standard deviation over the seeds."""
        spreads, runs = {}, list(self._figures[variant].values())
        for name in names:
            values = self._values(variant, name)
            spreads[name] = {
                "mean": statistics.mean(values) if values else None,
                "std": statistics.stdev(values) if len(values) > 1 else None,
            }
        counts = {"seeds": len(runs), "diverged": runs.count(None)}
        row = {"title": variant.title, "loss": variant.loss, "lambda": variant.weight}
        return row | counts | {"figures": spreads}

    def _write_tables(self, out: Path, names: list[str], summary: Any) -> None:
        runs = (
            [v.loss, v.weight, seed, not run, *((run or {}).get(n) for n in names)]
            for v, seeds in self._figures.items()
            for seed, run in seeds.items()
        )
        write_csv(
            out / "runs.csv", ["loss", "lambda", "seed", "diverged", *names], runs
        )
        keys = ["loss", "lambda", "seeds", "diverged"]
        columns = [(name, kind) for name in names for kind in ("mean", "std")]
        means = (
            [*map(row.get, keys), *(row["figures"][n][kind] for n, kind in columns)]
            for row in summary
        )
        write_csv(out / "summary.csv", [*keys, *map(" ".join, columns)], means)

    def _draw_sweep(self, path: Path, names: list[str]) -> None:
        variants = list(self._figures)
        rows: Any = [variant.title for variant in variants]
        if len({variant.loss for variant in variants}) == 1 < len(variants):
            variants.sort(key=lambda variant: variant.weight)
            rows = [variant.weight for variant in variants]
        panels = {}
        for name in names:
            unit, factor = (" (%)", 100) if show(name, 0).endswith("%") else ("", 1)
            panels[name + unit] = [
                [factor * value for value in self._values(variant, name)]
                for variant in variants
            ]
        draw_sweep(path, rows, panels)


def _winner(rows: list[dict[str, Any]], name: str) -> dict[str, Any] | None:
    """The row with the best mean of the figure `name`, and its lead over the next.

    The spread is the larger standard deviation of the two, or None with one seed. A
    row that lost a seed to divergence cannot win by those that it has left.
    """
    whole = [
        (row["figures"][name], row["title"])
        for row in rows
        if not row["diverged"] and row["figures"][name]["mean"] is not None
    ]
    if len(whole) < 2:
        return None
    (first, title), (second, next_title), *_ = sorted(
        whole, key=lambda r: -r[0]["mean"]
    )
    gap = first["mean"] - second["mean"]
    spread = None if first["std"] is None else max(first["std"], second["std"])
    return {
        "title": title,
        "figure": name,
        "runner_up": next_title,
        "gap": gap,
        "spread": spread,
        "within_spread": None if spread is None else gap <= spread,
    }


def _caption(row: dict[str, Any], names: list[str], seed: int) -> str:
    """The table's figures, which are of all the seeds."""
    text = ", ".join(f"{n} {show(n, row['figures'][n]['mean'])}" for n in names)
    seeds: int = row["seeds"] - row["diverged"]
    return text + f"\nmeans of {seeds} seeds; seed {seed} is drawn" * (seeds > 1)
