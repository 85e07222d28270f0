"""`train` as a scikit-learn estimator."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.recipe import BackboneFunction, Recipe
from centerloss.training.train import train

try:
    from sklearn import base
    from sklearn.utils import check_random_state, multiclass, validation
except ImportError as error:
    raise ImportError(
        'Embedder needs scikit-learn: pip install ".[sklearn]"'
    ) from error


@dataclass(eq=False, repr=False, kw_only=True)
class Embedder(
    base.ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    base.ClassifierMixin,  # type: ignore[misc]
    base.TransformerMixin,  # type: ignore[misc]
    base.BaseEstimator,  # type: ignore[misc]
):
    """A net trained with center loss: `transform` embeds, and `predict` classifies.

    X is a table of numbers with a row for each sample, an array of images, or a list
    of images or of their paths. The parameters are `train`'s, and None takes its
    default; `recipe` holds any others. After `fit`, `model_` is the `Model`.

    >>> embedder = Embedder(feature_width=16).fit(X_train, y_train)
    >>> embedder.transform(X_test).shape
    (450, 16)
    """

    backbone: str | BackboneFunction | None = None
    weights: PathLike | None = None
    width: int | None = None
    feature_width: int | None = None
    loss: str | None = None
    loss_weight: float | None = None
    alpha: float | None = None
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    rate: float | None = None
    augment: str | Sequence[str] | None = None
    recipe: Recipe | PathLike | None = None
    gpu: bool = False
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: Any, y: Any) -> Self:
        if y is None:
            raise Error("Embedder requires y to be passed, but the target y is None")
        X = self._checked(X, reset=True)
        y = validation.column_or_1d(y, warn=True)
        validation.assert_all_finite(y, input_name="y")
        validation.check_consistent_length(X, y)
        multiclass.check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        settings = self.get_params(deep=False)
        if not isinstance(seed := settings.pop("random_state"), int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        # The labels are places in `classes`, which no other run shares.
        settings |= {"seed": seed, "new_classes": True}
        with tempfile.TemporaryDirectory() as folder:
            packed = pickle.dumps(train((X, labels), Path(folder, "run"), **settings))
        self.model_ = pickle.loads(packed)  # An unpickled model needs no run's folder.
        self.classes_, self._n_features_out = classes, self.model_.feature_width
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        validation.check_is_fitted(self, "model_")
        features: NDArray[np.float32] = self.model_.embed(self._checked(X))
        _require_all(np.isfinite(features[:, 0]))
        return features

    def predict(self, X: Any) -> NDArray[Any]:
        validation.check_is_fitted(self, "model_")
        found = self.model_.predict(self._checked(X))
        _require_all(np.array(list(map(bool, found))))
        labels: NDArray[Any] = self.classes_[[int(best.name) for (best,) in found]]
        return labels

    def _checked(self, X: Any, reset: bool = False) -> Any:
        """A table goes through scikit-learn's checks, and images through ours."""
        if _holds_images(X):
            return X
        return validation.validate_data(self, X, reset=reset, dtype=np.float32)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _holds_images(X: Any) -> bool:
    if getattr(X, "ndim", 1) != 1:
        return bool(X.ndim > 2)
    first: Any = next(iter(X), None) if isinstance(X, Iterable) else None
    return isinstance(first, str | os.PathLike | Image.Image) or np.ndim(first) > 1


def _require_all(readable: NDArray[np.bool_]) -> None:
    if not readable.all():
        raise Error(f"the image in row {readable.argmin()} of X cannot be read")
