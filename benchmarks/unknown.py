"""Measure how well strangers are turned away, on real data.

python benchmarks/unknown.py scores DATA OUT
python benchmarks/unknown.py rates RUN DATA --calibrate 20 --enrol 5
"""

import logging
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

import centerloss
from centerloss.data.opening import open_data
from centerloss.data.source import Source
from centerloss.inference.rejection import sureness
from centerloss.metrics.arrays import Floats
from centerloss.metrics.identification import told_apart
from centerloss.metrics.verification import all_pairs
from centerloss.metrics.whitening import Whitening, whitening

LAMBDAS, SEEDS, STEPS, MOST_IMAGES = (0, 0.03), range(3), 1000, 3000


@click.group(help=__doc__)
def main() -> None:
    logging.getLogger("centerloss").setLevel(logging.ERROR)


def all_scores(
    model: centerloss.Model, features: Floats, whitened: Whitening
) -> dict[str, Floats]:
    best, measures = model.ranker.measure({model.run.feature: features})
    gaps = whitened(features) - whitened(model.centers.vectors[best[:, 0]])
    return {name: sureness(measures, name) for name in measures} | {
        "whitened distance": -np.linalg.norm(gaps, axis=1),
        "largest logit": model.tables["classifier"].search(features).scores[:, 0],
    }


@main.command()
@click.argument("data", type=click.Path(exists=True))
@click.argument("out", type=click.Path(path_type=Path))
def scores(data: str, out: Path) -> None:
    """Train on 60% of the classes of the converted DATA, and tell the rest from them.

    Half of the held-out images fit the whitening, and the other half are scored.
    """
    results = defaultdict(list)
    for seed in SEEDS:
        known, new = open_data(data).pick("train").hold_out(0.4, "classes", seed)
        train, test = known.hold_out(0.25, "images", seed)
        test, new = (s.select(range(min(len(s), MOST_IMAGES))) for s in (test, new))
        if not (folder := out / f"data-{seed}").exists():
            centerloss.convert(train, folder)
        for weight in LAMBDAS:
            settings = {"loss_weight": weight, "seed": seed, "steps": STEPS}
            run = out / f"run-{weight}-{seed}"
            model = centerloss.train(folder, run, resume=True, **settings)
            features, half = model.embed(test), len(test) // 2
            whitened = whitening(features[:half], test.labels[:half])
            ours = all_scores(model, features[half:], whitened)
            theirs = all_scores(model, model.embed(new), whitened)
            for name, values in ours.items():
                found = told_apart(values, theirs[name])
                results[weight, name].append([found["auroc"], found["false_accepts"]])
    for (weight, name), runs in results.items():
        area, accepted = np.mean(runs, axis=0)
        print(
            f"lambda {weight:<5} {name:18} AUROC {area:.3f} ± "
            f"{np.std(runs, axis=0, ddof=1)[0]:.3f}, accepted {accepted:.1%}"
        )


@main.command()
@click.argument("run", type=click.Path(exists=True))
@click.argument("data", type=click.Path(exists=True))
@click.option("--calibrate", default=20, help="Classes to calibrate on.")
@click.option("--enrol", default=5, help="Classes to enrol, from one image each.")
@click.option("--splits", default=30)
def rates(run: str, data: str, calibrate: int, enrol: int, splits: int) -> None:
    """Set the default rates that are stated beside those that other classes get."""
    with tempfile.TemporaryDirectory() as folder:
        model = centerloss.Model(shutil.copytree(run, Path(folder, "run")))
        source = open_data(data, model.run.format).pick("test")
        features, results = model.embed(source), defaultdict(list)
        for seed in range(splits):
            order = np.random.default_rng(seed).permutation(len(source.classes))
            places = order[source.labels]
            held = source.select(places < calibrate)
            pairs = centerloss.calibrate(model, held, overwrite=True)
            assert hasattr(pairs, "far")
            rest = places >= calibrate
            roc = all_pairs(features[rest], source.labels[rest]).roc
            far, tar = roc.rates(np.array([pairs.threshold]))
            results["pairs"].append((pairs.far, far[0], tar[0]))
            staff, strangers = places < calibrate + enrol, places >= calibrate + enrol
            found = gallery_rates(model, source, features, rest & staff, strangers)
            results["gallery"].append(found)
    for name, runs in results.items():
        stated, accepted, kept = np.transpose(runs)
        print(
            f"{name}: stated {stated.mean():.2%}; accepted {accepted.mean():.3%} on "
            f"average and at most {accepted.max():.2%}, within the stated rate in "
            f"{(accepted <= stated).sum()} of {splits} splits; kept {kept.mean():.1%}"
        )


def gallery_rates(
    model: centerloss.Model,
    source: Source,
    features: Floats,
    staff: np.ndarray,
    strangers: np.ndarray,
) -> tuple[float, float, float]:
    """The stated rate, the strangers who are named, and the staff named rightly."""
    names, rows = np.array(source.classes)[source.labels], np.flatnonzero(staff)
    firsts = rows[np.unique(names[rows], return_index=True)[1]]
    gallery, others = centerloss.Gallery(model), np.setdiff1d(rows, firsts)
    gallery.enrol_features(features[firsts], names[firsts])
    answers = np.array([ranked[0].name for ranked in gallery.search(features)])
    accepted = np.mean(answers[strangers] != centerloss.UNKNOWN)
    return gallery.promised_far(), accepted, np.mean(answers[others] == names[others])


if __name__ == "__main__":
    main()
