import tracemalloc

import numpy as np
import pytest
from sklearn import metrics, neighbors

from centerloss import Centers, Error
from centerloss.metrics import verification
from centerloss.metrics.classification import ClassMoments, Ranking


def clusters(seed, rows=400, classes=12, width=6, offset=0.0):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(rows) % classes)
    features = random.normal(size=(classes, width))[labels]
    features += random.normal(size=(rows, width)) + offset
    return features.astype(np.float32), labels


@pytest.mark.parametrize("seed", range(3))
def test_ranking_agrees_with_scikit_learn(seed):
    scores, labels = clusters(seed, width=12)
    ranking = Ranking()
    for part in np.array_split(np.arange(len(labels)), 7):
        ranking.add(scores[part], labels[part])
    for k in (1, 5):
        expected = metrics.top_k_accuracy_score(labels, scores, k=k)
        assert ranking.accuracy()[f"top{k}"] == pytest.approx(expected)
    matrix = metrics.confusion_matrix(labels, scores.argmax(axis=1))
    np.fill_diagonal(matrix, 0)
    worst = ranking.most_confused(range(12), 5)
    assert [p["count"] for p in worst] == sorted(matrix.ravel())[:-6:-1]
    assert all(matrix[p["true"], p["predicted"]] == p["count"] for p in worst)


def test_equal_scores_do_not_all_count_as_right():
    ranking = Ranking()
    ranking.add(np.zeros((10, 10)), np.arange(10))
    assert ranking.accuracy() == {"top1": 0.1, "top5": 0.5}


@pytest.mark.parametrize("offset", [0, 1000])
def test_scatter_and_nearest_center_agree_with_scikit_learn(offset):
    features, labels = clusters(0, offset=offset)
    moments = ClassMoments(12, 6)
    for part in np.array_split(np.arange(len(labels)), 5):
        moments.add(features[part], labels[part])
    wide = features.astype(float)
    index = metrics.calinski_harabasz_score(wide, labels)
    assert moments.scatter() == pytest.approx((400 - 12) / (12 - 1) / index)
    reference = neighbors.NearestCentroid().fit(wide, labels)
    distances = Centers(range(12), moments.means()).distances(features)
    expected = metrics.pairwise_distances(wide, reference.centroids_)
    np.testing.assert_allclose(distances, expected, atol=1e-3)


@pytest.mark.parametrize(("block", "offset"), [(2048, 0), (64, 0), (133, 0), (64, 20)])
def test_all_pairs_agrees_with_scikit_learn(monkeypatch, block, offset):
    monkeypatch.setattr(verification, "BLOCK", block)
    features, labels = clusters(1, offset=offset)
    rank1, roc = verification.all_pairs(features, labels)
    search = neighbors.NearestNeighbors(n_neighbors=1, metric="cosine")
    nearest = search.fit(features.astype(float)).kneighbors()[1][:, 0]
    assert rank1 == pytest.approx(np.mean(labels[nearest] == labels), abs=0.003)
    upper = np.triu_indices(len(labels), 1)
    similarity = metrics.pairwise.cosine_similarity(features.astype(float))[upper]
    same = (labels[:, None] == labels)[upper]
    far, tar, _ = metrics.roc_curve(same, similarity, drop_intermediate=False)
    summary = roc.summary([0.1, 0.01, 0.001])
    assert (summary["same_pairs"], summary["different_pairs"]) == (
        same.sum(),
        (~same).sum(),
    )
    assert summary["auc"] == pytest.approx(
        metrics.roc_auc_score(same, similarity), abs=1e-5
    )
    for point in summary["tar_at_far"]:
        assert point["tar"] == pytest.approx(tar[far <= point["far"]].max(), abs=5e-4)
        accepted = similarity[~same] >= point["threshold"]
        assert accepted.mean() == pytest.approx(point["far"], rel=0.05)
    assert roc.at(1e-6)["tar"] is None


def test_a_class_of_one_image_is_no_probe():
    features = np.array([[1, 0], [1, 0.1], [0, 1]], np.float32)
    assert verification.all_pairs(features, np.array([0, 0, 1]))[0] == 1


def test_all_pairs_keeps_no_table_of_pairs(monkeypatch):
    monkeypatch.setattr(verification, "BLOCK", 1000)
    features, labels = clusters(0, rows=8000, classes=2)
    tracemalloc.start()
    verification.all_pairs(features, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000**2  # A quarter of the similarities as float32.


def test_fold_accuracies_match_a_search_over_thresholds():
    random = np.random.default_rng(0)
    same, folds = random.random(300) < 0.5, np.arange(300) // 30
    similarity = (random.normal(size=300) + same).round(1)
    expected = []
    for fold in range(10):
        rest = folds != fold
        values = np.unique(similarity[rest])
        best = max(
            (values[1:] + values[:-1]) / 2,
            key=lambda t, rest=rest: np.mean((similarity[rest] > t) == same[rest]),
        )
        expected.append(metrics.accuracy_score(same[~rest], similarity[~rest] > best))
    np.testing.assert_allclose(
        verification.fold_accuracies(similarity, same, folds), expected
    )


def test_centers_carry_over_by_name_and_unstarted_ones_never_win():
    centers = Centers(["a", "b"], [[1, 2], [3, 4]]).for_classes(["b", "new", "a"])
    assert centers.vectors.tolist() == [[3, 4], [0, 0], [1, 2]]
    assert centers.distances(np.zeros((1, 2), np.float32)).argmin() == 2
    for classes, vectors in (("ab", [[1]]), ("aa", [[1], [2]]), ("a", [[np.nan]])):
        with pytest.raises(Error):
            Centers(classes, vectors)
