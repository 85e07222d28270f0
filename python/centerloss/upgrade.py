"""Older stored formats of runs, recipes and comparisons, brought to today's on reading.

Version 1 has no manifests, class tables, digests or record of the training images.
Version 2 has the setting `mirror`, and does not say if that record is complete.
"""

from collections.abc import Callable, Mapping
from typing import Any

# What a command wrote in a version 1 folder, beside its marker.
RUN_FILES = (
    *(f"{name}.prototxt" for name in ("train", "test", "deploy", "solver")),
    *("model.caffemodel", "initial.caffemodel"),
    *(f"snapshots/model_iter_*.{end}" for end in ("caffemodel", "solverstate", "h5")),
    *("history.json", "curves.png", "caffe.log"),
)
COMPARISON_FILES = (
    *("metrics.json", "features.png", "roc.png"),
    *(
        f"data/{part}{name}"
        for part in ("train/", "test/")
        for name in ("dataset.json", "data.mdb", "lock.mdb")
    ),
    *(f"lambda-*-seed-*/{name}" for name in ("run.json", *RUN_FILES)),
)


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a recipe, a run or a comparison."""
    result = dict(stored)
    if result.get("mirror") in (True, False) and result.pop("mirror"):
        others = result.get("augment", [])
        if isinstance(others, list):
            result["augment"] = sorted({*map(str, others), "mirror"})
        else:
            result["augment"] = f"{others},mirror"
    return result


def run(stored: Mapping[str, Any], deploy: Callable[[], Any]) -> dict[str, Any]:
    """What run.json holds. `deploy` reads the run's deploy net."""
    result = dict(stored)
    if "tables" not in result:
        # Each version 1 run has one head, on the blob that its classifier reads.
        feature = {each.name: each for each in deploy().layer}["classifier"].bottom[0]
        classifier = {"layer": "classifier", "scoring": "dot", "bias": 1}
        centers = {"layer": "center_loss", "scoring": "distance"}
        result["feature"] = feature
        result["tables"] = {
            "classifier": classifier | {"input": feature},
            "centers": centers | {"input": feature},
        }
        result["recipe"] |= {"shuffle": False, "warmup": 0}
    if "made_in" not in result:
        recipe = result["recipe"] = result["recipe"] and settings(result["recipe"])
        result["made_in"] = 2 if "tables" in stored else 1
        result["history_known"] = bool(recipe) and recipe["weights"] == "none"
    return result


def reader(net: Any) -> Any:
    """The settings of a run's data layer, which in version 1 is Caffe's own."""
    first = net.layer[0]
    return first.data_param if first.type == "Data" else first.batch_param
