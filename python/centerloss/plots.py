"""The pictures: features, training curves, the ROC and confused classes."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from centerloss.files import whole_file
from centerloss.metrics.classification import Floats, Labels
from centerloss.report import log

MAX_CLASSES = 10  # As many as colours can tell apart.
_BASE_FONT = "DejaVu Sans"


@dataclass(frozen=True)
class Cloud:
    """Some features of a few classes. Label i is `classes[i]`, with center i."""

    classes: list[str]
    features: Floats
    labels: Labels
    centers: Floats


def draw_features(path: Path, clouds: Mapping[str, Cloud]) -> None:
    """One panel for each titled cloud. Wide features are projected by PCA."""
    columns = len(clouds) if len(clouds) <= 3 else 2 if len(clouds) == 4 else 3
    rows = -(-len(clouds) // columns)
    names = [_literal(name) for name in next(iter(clouds.values())).classes]
    key_width = 0.8 + 0.08 * max(map(len, names))
    with _figure(path, 5 * columns + key_width, 5 * rows + 0.2, names) as figure:
        for index, (title, cloud) in enumerate(clouds.items(), 1):
            axes = figure.add_subplot(rows, columns, index, title=title)
            points, centers = _in_plane(cloud)
            size = float(np.clip(8000 / len(points), 2, 24))
            colours = matplotlib.colormaps["tab10"](cloud.labels)
            axes.scatter(
                points[:, 0], points[:, 1], size, colours, alpha=0.75, linewidths=0
            )
            axes.scatter(
                centers[:, 0], centers[:, 1], 70, "k", marker="X", edgecolors="w"
            )
            axes.set_aspect("equal", "datalim")
            if (width := cloud.features.shape[1]) > 2:
                axes.set_xlabel(f"first two principal components of {width}")
        keys = [
            axes.plot([], [], "o", color=f"C{label}")[0] for label in range(len(names))
        ]
        keys += axes.plot([], [], "kX")
        figure.legend(
            keys, [*names, "center"], loc="outside right center", frameon=False
        )


def draw_curves(path: Path, history: Mapping[str, list[list[float]]]) -> None:
    """Each series of [step, value] in a panel of its own."""
    series = {name: np.array(rows) for name, rows in history.items() if rows}
    titles = {
        "softmax_loss": "Softmax loss",
        "center_loss": "Center loss, before lambda",
        "accuracy": "Accuracy on a sample of the test set",
    }
    with _figure(path, 4 * len(series), 3.4) as figure:
        for index, (name, rows) in enumerate(series.items(), 1):
            axes = figure.add_subplot(1, len(series), index, xlabel="step")
            axes.plot(*rows.T, marker="." if len(rows) < 50 else "", linewidth=1)
            axes.set_title(titles[name])
            axes.grid(alpha=0.3)
            if name != "accuracy" and rows[:, 1].max() > 0:
                axes.set_yscale("log", nonpositive="mask")


def draw_roc(path: Path, curves: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    with _figure(path, 5.5, 4.2) as figure:
        axes = figure.add_subplot(xscale="log", ylim=(0, 1.01), title="ROC")
        for title, curve in curves.items():
            far, tar = np.array(curve["far"]), np.array(curve["tar"])
            axes.plot(far[far > 0], tar[far > 0], label=title)
        axes.set(xlabel="false accept rate", ylabel="true accept rate")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")


def draw_confusions(path: Path, pairs: Sequence[Mapping[str, Any]]) -> None:
    names = [_literal(f"{pair['true']} → {pair['predicted']}") for pair in pairs]
    width = 5 + 0.08 * max(map(len, names))
    with _figure(path, width, 1.2 + 0.3 * len(pairs), names) as figure:
        axes = figure.add_subplot(title="Most confused: true → predicted")
        axes.barh(range(len(pairs)), [pair["count"] for pair in pairs])
        axes.set_yticks(range(len(pairs)), names, fontsize=12)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("images")
        axes.invert_yaxis()


def fonts_for(texts: Iterable[str]) -> list[str]:
    """Font families that between them have the characters of `texts`."""

    def has(file: str) -> set[str]:
        font = font_manager.get_font(file)
        return {letter for letter in missing if font.get_char_index(ord(letter))}

    families = [_BASE_FONT]
    missing = {letter for text in texts for letter in text if letter.isprintable()}
    missing -= has(font_manager.findfont(_BASE_FONT))
    # The files are listed anew: matplotlib's cache misses fonts installed after it.
    for file in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(RuntimeError, OSError):  # A font that FreeType cannot draw.
            if found := has(file):
                font_manager.fontManager.addfont(file)
                families.append(font_manager.get_font(file).family_name)
                missing -= found
        if not missing:
            break
    if missing:
        log.warning(
            "no installed font has %s, so pictures show boxes; for Chinese, install "
            "one such as Debian's fonts-wqy-microhei",
            "".join(sorted(missing)[:10]),
        )
    return families


@contextmanager
def _figure(
    path: Path, width: float, height: float, texts: Iterable[str] = ()
) -> Iterator[Figure]:
    style: Any = {"font.family": fonts_for(texts)}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # `fonts_for` has said so once.
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with whole_file(path) as stage:
            figure.savefig(stage)


def _literal(text: str) -> str:
    """A class name as text that matplotlib draws as it is, and not as a formula."""
    return text.encode(errors="replace").decode().replace("$", r"\$")


def _in_plane(cloud: Cloud) -> tuple[Floats, Floats]:
    features, centers = cloud.features, cloud.centers[cloud.centers.any(axis=1)]
    both = np.concatenate([features, centers])
    if both.shape[1] > 2:
        both = both - features.mean(axis=0)
        # Two axes are all that is wanted, so power iteration does for a full SVD.
        rows = both[: len(features)]
        axes = np.random.default_rng(0).normal(size=(both.shape[1], 8)).astype("f4")
        for _ in range(10):
            axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
        both = both @ axes @ np.linalg.svd(rows @ axes, full_matrices=False)[2][:2].T
    both = np.pad(both, ((0, 0), (0, 2 - both.shape[1])))
    return both[: len(features)], both[len(features) :]
