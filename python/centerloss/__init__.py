"""Center loss in Caffe: from a folder of images to an evaluated embedding.

    data = centerloss.convert("photos", "data", hold_out=0.2)
    model = centerloss.train("data", "run", loss_weight=0.03)
    metrics = centerloss.evaluate(model, data["test"])

Names are imported on first use, so that importing this package loads neither Caffe
nor matplotlib.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from centerloss.data.dataset import Dataset as Dataset
    from centerloss.data.readers.mnist import download_mnist as download_mnist
    from centerloss.errors import Error as Error
    from centerloss.metrics.centers import Centers as Centers
    from centerloss.nets.builder import build_prototxts as build_prototxts
    from centerloss.nets.head import add_joint_head as add_joint_head
    from centerloss.recipe import Recipe as Recipe
    from centerloss.runs.answers import UNKNOWN as UNKNOWN
    from centerloss.runs.gallery import Gallery as Gallery
    from centerloss.runs.model import Model as Model
    from centerloss.workflows.calibration import calibrate as calibrate
    from centerloss.workflows.comparison import compare as compare
    from centerloss.workflows.conversion import convert as convert
    from centerloss.workflows.conversion import convert_digits as convert_digits
    from centerloss.workflows.evaluation import evaluate as evaluate
    from centerloss.workflows.importing import import_model as import_model
    from centerloss.workflows.suspects import find_suspects as find_suspects
    from centerloss.workflows.training import train as train

_HOMES = {
    "Centers": "metrics.centers",
    "Dataset": "data.dataset",
    "Error": "errors",
    "Gallery": "runs.gallery",
    "Model": "runs.model",
    "Recipe": "recipe",
    "UNKNOWN": "runs.answers",
    "add_joint_head": "nets.head",
    "build_prototxts": "nets.builder",
    "calibrate": "workflows.calibration",
    "compare": "workflows.comparison",
    "convert": "workflows.conversion",
    "convert_digits": "workflows.conversion",
    "download_mnist": "data.readers.mnist",
    "evaluate": "workflows.evaluation",
    "find_suspects": "workflows.suspects",
    "import_model": "workflows.importing",
    "train": "workflows.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'centerloss' has no attribute {name!r}")
    return getattr(importlib.import_module(f"centerloss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
