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
    from centerloss.comparison.compare import compare as compare
    from centerloss.data.conversion import convert as convert
    from centerloss.data.conversion import convert_digits as convert_digits
    from centerloss.data.dataset import Dataset as Dataset
    from centerloss.data.readers.mnist import download_mnist as download_mnist
    from centerloss.errors import Error as Error
    from centerloss.evaluation.calibrate import calibrate as calibrate
    from centerloss.evaluation.evaluate import evaluate as evaluate
    from centerloss.evaluation.features import evaluate_features as evaluate_features
    from centerloss.evaluation.suspects import find_suspects as find_suspects
    from centerloss.inference.answers import UNKNOWN as UNKNOWN
    from centerloss.inference.enrolling import enrol as enrol
    from centerloss.inference.gallery import Gallery as Gallery
    from centerloss.inference.model import Model as Model
    from centerloss.interchange.export import export as export
    from centerloss.interchange.importing import import_model as import_model
    from centerloss.interchange.onnx_import import import_onnx as import_onnx
    from centerloss.metrics.centers import Centers as Centers
    from centerloss.nets.builder import build_prototxts as build_prototxts
    from centerloss.nets.head import add_joint_head as add_joint_head
    from centerloss.recipe import Recipe as Recipe
    from centerloss.training.estimator import Embedder as Embedder
    from centerloss.training.train import train as train
    from centerloss.training.whitening import whiten as whiten

_HOMES = {
    "Centers": "metrics.centers",
    "Dataset": "data.dataset",
    "Embedder": "training.estimator",
    "Error": "errors",
    "Gallery": "inference.gallery",
    "Model": "inference.model",
    "Recipe": "recipe",
    "UNKNOWN": "inference.answers",
    "add_joint_head": "nets.head",
    "build_prototxts": "nets.builder",
    "calibrate": "evaluation.calibrate",
    "compare": "comparison.compare",
    "convert": "data.conversion",
    "convert_digits": "data.conversion",
    "download_mnist": "data.readers.mnist",
    "enrol": "inference.enrolling",
    "evaluate": "evaluation.evaluate",
    "evaluate_features": "evaluation.features",
    "export": "interchange.export",
    "find_suspects": "evaluation.suspects",
    "import_model": "interchange.importing",
    "import_onnx": "interchange.onnx_import",
    "train": "training.train",
    "whiten": "training.whitening",
}
# A star import must not need an extra.
__all__ = [name for name in _HOMES if name != "Embedder"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'centerloss' has no attribute {name!r}")
    return getattr(importlib.import_module(f"centerloss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
