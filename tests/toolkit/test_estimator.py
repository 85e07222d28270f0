"""`Embedder`, as scikit-learn and its users see it."""

import pickle

import numpy as np
import pytest
from samples import TINY, pattern
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from centerloss import Embedder, Error
from centerloss.plots import curves

SMALL = {"width": 16, "feature_width": 4, "batch_size": 32, "steps": 60}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes ten times as long as these fits."""
    monkeypatch.setattr(curves, "draw_curves", lambda *_: None)


@parametrize_with_checks([Embedder(**SMALL)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_tells_good_settings_from_bad():
    random, y = np.random.default_rng(0), np.arange(240) % 4
    X = random.normal(0, 4, (240, 20))
    X[:, :4] = np.eye(4)[y] + random.normal(0, 0.1, (240, 4))
    steps = StandardScaler(), Embedder(**SMALL), KNeighborsClassifier()
    grid = {"embedder__rate": [1e-9, 0.05]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2).fit(X, y)
    assert search.best_params_ == {"embedder__rate": 0.05} and search.best_score_ > 0.9


@pytest.mark.parametrize(
    "names", [[10, -3, 7], [True, False], ["b", " a", ""], [2.0, 1.0]], ids=str
)
def test_labels_come_back_as_they_went_in(names):
    kinds = np.arange(60) % len(names)
    X = np.array([pattern(kind, row) for row, kind in enumerate(kinds)])
    y = np.array(names)[kinds]
    embedder = pickle.loads(pickle.dumps(Embedder(**TINY).fit(X[:48], y[:48])))
    found = embedder.predict(X[48:])
    assert found.dtype == y.dtype and found.tolist() == y[48:].tolist()
    assert embedder.score(X[48:], y[48:]) == 1
    assert embedder.transform(X).shape == (60, 8)


def test_image_files(photos, tmp_path):
    files = sorted(photos.glob("known/train/*/*.png"))
    embedder = Embedder(**TINY).fit(files, [file.parent.name for file in files])
    assert embedder.predict([str(files[0]), str(files[-1])]).tolist() == ["c0", "c6"]
    (tmp_path / "bad.png").write_text("no image")
    for method in embedder.predict, embedder.transform:
        with pytest.raises(Error, match="row 1 of X"):
            method([files[0], tmp_path / "bad.png"])
