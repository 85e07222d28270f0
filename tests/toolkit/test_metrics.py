import tracemalloc

import numpy as np
import pytest
from scipy import optimize, special
from sklearn import covariance, metrics, neighbors

from centerloss import Centers, Error
from centerloss.metrics import (
    arrays,
    classification,
    identification,
    retrieval,
    tables,
    verification,
)
from centerloss.metrics.centers import class_means, scatter
from centerloss.metrics.identification import open_set, threshold_keeping, told_apart
from centerloss.metrics.retrieval import Part, leave_one_out, retrieve
from centerloss.metrics.tables import ClassTable
from centerloss.metrics.whitening import whitening


def peak_bytes(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def clusters(seed, rows=400, classes=12, width=6, offset=0.0):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(rows) % classes)
    features = random.normal(size=(classes, width))[labels]
    features += random.normal(size=(rows, width)) + offset
    return features.astype(np.float32), labels


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(
    ("at_once", "top"), [(4096, 5), (7, 1), (3, 5), (16, 20), (9, 99)]
)
def test_a_search_in_blocks_equals_a_whole_softmax(monkeypatch, cosine, at_once, top):
    monkeypatch.setattr(tables, "CLASSES_AT_ONCE", at_once)
    features, vectors = 30 * clusters(0)[0], clusters(1, rows=40)[0]
    bias = np.linspace(-9, 9, 40, dtype=np.float32)
    if cosine:
        table = ClassTable(vectors, "cosine", scale=30)
        scores = 30 * metrics.pairwise.cosine_similarity(
            features.astype(float), vectors
        )
    else:
        table, scores = (
            ClassTable(vectors, "dot", bias),
            features.astype(float) @ vectors.T + bias,
        )
    found = table.search(features, top, softmax=True)
    best = np.argsort(-scores, axis=1)[:, :top]
    np.testing.assert_equal(found.rows, best)
    expected = np.take_along_axis(special.softmax(scores, axis=1), best, 1)
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-4)
    np.testing.assert_equal(table.search(features, top).rows, best)
    second = table.search(features, without=best[:, 0]).rows[:, 0]
    np.testing.assert_equal(second, np.argsort(-scores, axis=1)[:, 1])


@pytest.mark.parametrize(("at_once", "offset"), [(4096, 0), (7, 0), (7, 3000)])
def test_the_nearest_center_by_distance_is_scikit_learns(monkeypatch, at_once, offset):
    monkeypatch.setattr(tables, "CLASSES_AT_ONCE", at_once)
    features, centers = (clusters(0, n, offset=offset)[0] for n in (400, 40))
    centers[3] = 0  # It has not started.
    distances = metrics.pairwise_distances(
        features.astype(float), centers.astype(float)
    )
    distances[:, 3] = np.inf
    table = ClassTable(centers, "distance")
    found = table.search(features, 40)
    np.testing.assert_allclose(-found.scores, np.sort(distances), rtol=1e-3)
    np.testing.assert_equal(found.rows[:, 0], distances.argmin(axis=1))
    assert (found.rows[:, -1] == -1).all()
    if not offset:  # As an export computes it.
        best = (features @ centers.T + table.bias).argmax(axis=1)
        np.testing.assert_equal(best, distances.argmin(axis=1))


def test_a_search_copies_neither_the_table_nor_keeps_all_scores():
    # One byte in, as a table that is mapped from a caffemodel may be.
    vectors = np.ndarray((200_000, 32), np.float32, np.zeros(25_600_001, np.uint8), 1)
    vectors[:] = np.random.default_rng(0).random(vectors.shape, np.float32) - 0.5
    features, found = vectors[-100:].copy(), []
    table = ClassTable(vectors, "cosine")
    peak = peak_bytes(lambda: found.append(table.search(features, 5, softmax=True)))
    assert found[0].rows[:, 0].tolist() == list(range(199_900, 200_000))
    assert peak < vectors.nbytes / 3


def test_accuracy_and_confusions_agree_with_scikit_learn():
    scores, labels = clusters(0, width=12)
    chosen = ClassTable(np.eye(12)).search(scores, 5).rows
    for k in (1, 5):
        expected = metrics.top_k_accuracy_score(labels, scores, k=k)
        assert classification.accuracy(chosen, labels)[f"top{k}"] == pytest.approx(
            expected
        )
    predicted, names = scores.argmax(axis=1), range(12)
    matrix = metrics.confusion_matrix(labels, predicted)
    counts = classification.confusion(chosen[:, 0], labels, names)
    assert [[counts[i].get(j, 0) for j in names] for i in names] == matrix.tolist()
    uneven = slice(50)
    assert classification.accuracy(chosen[uneven], labels[uneven])[
        "balanced"
    ] == pytest.approx(
        metrics.balanced_accuracy_score(labels[uneven], predicted[uneven])
    )
    recalls = metrics.recall_score(labels, predicted, average=None)
    assert classification.recalls(predicted, labels, names) == dict(enumerate(recalls))
    np.fill_diagonal(matrix, 0)
    worst = classification.most_confused(counts, 5)
    assert [p["count"] for p in worst] == sorted(matrix.ravel())[:-6:-1]
    assert all(matrix[p["true"], p["predicted"]] == p["count"] for p in worst)


def test_equal_scores_do_not_all_count_as_right(monkeypatch):
    monkeypatch.setattr(tables, "CLASSES_AT_ONCE", 3)
    chosen = ClassTable(np.eye(10)).search(np.zeros((10, 10)), 5).rows
    found = classification.accuracy(chosen, np.arange(10))
    assert found == {"top1": 0.1, "top5": 0.5, "balanced": 0.1}


@pytest.mark.parametrize(("block", "offset"), [(1024, 0), (7, 0), (100, 1000)])
def test_means_and_scatter_agree_with_scikit_learn(monkeypatch, block, offset):
    monkeypatch.setattr(arrays, "BLOCK", block)
    features, labels = clusters(0, offset=offset)
    wide = features.astype(float)
    index = metrics.calinski_harabasz_score(wide, labels)
    assert scatter(features, labels) == pytest.approx((400 - 12) / (12 - 1) / index)
    means = neighbors.NearestCentroid().fit(wide, labels).centroids_
    np.testing.assert_allclose(class_means(features, labels, 12), means, rtol=1e-6)


@pytest.mark.parametrize(("block", "offset"), [(2048, 0), (64, 0), (133, 0), (64, 20)])
def test_all_pairs_agrees_with_scikit_learn(monkeypatch, block, offset):
    monkeypatch.setattr(arrays, "BLOCK", block)
    features, labels = clusters(1, offset=offset)
    result = verification.all_pairs(features, labels)
    roc, cosines = (
        result.roc,
        metrics.pairwise.cosine_similarity(features.astype(float)),
    )
    later = np.where(labels[:, None] < labels, cosines, -np.inf).max(axis=1)
    np.testing.assert_allclose(result.similarity, later, atol=1e-6)
    rows = np.flatnonzero(result.impostor >= 0)
    np.testing.assert_allclose(
        cosines[rows, result.impostor[rows]], later[rows], 0, 1e-6
    )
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
    eer = optimize.brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1)
    assert summary["eer"] == pytest.approx(eer, abs=1e-4)
    for point in summary["tar_at_far"]:
        assert point["tar"] == pytest.approx(tar[far <= point["far"]].max(), abs=5e-4)
        accepted = similarity[~same] >= point["threshold"]
        assert accepted.mean() == pytest.approx(point["far"], rel=0.05)
    assert roc.at(1e-6)["tar"] is None
    histogram = roc.histogram()
    counts = np.histogram(similarity[same], histogram["edges"])[0]
    np.testing.assert_allclose(histogram["same"], counts / same.sum(), atol=1e-3)
    assert sum(histogram["different"]) == pytest.approx(1)


def test_a_class_of_one_image_is_no_probe():
    features = np.array([[1, 0], [1, 0.1], [0, 1]], np.float32)
    assert leave_one_out(features, np.array([0, 0, 1])).summary()["rank1"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_recall_and_map_at_r_are_pytorch_metric_learnings(monkeypatch, seed):
    torch = pytest.importorskip("torch")
    from pytorch_metric_learning.distances import CosineSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    monkeypatch.setattr(retrieval, "_SAMPLED", 64)
    random = np.random.default_rng(seed)
    classes, width = random.integers(3, 200), random.choice([3, 16, 128])
    labels = random.zipf(1.3, 900) % classes  # Uneven, and some are alone.
    features = random.normal(size=(classes, width))[labels]
    features = (features + random.normal(0, width**0.3, (900, width))).astype("f4")
    names = "mean_average_precision_at_r", "precision_at_1", "mean_average_precision"
    theirs = AccuracyCalculator(names, knn_func=CustomKNN(CosineSimilarity()))
    x, y = torch.tensor(features, dtype=torch.float64), torch.tensor(labels)

    expected, ours = (
        theirs.get_accuracy(x, y),
        leave_one_out(features, labels).summary(),
    )
    assert ours["map_at_r"] == pytest.approx(expected[names[0]], abs=1e-5)
    assert ours["rank1"] == pytest.approx(expected[names[1]])
    search = neighbors.NearestNeighbors(n_neighbors=8, metric="cosine")
    right = labels[search.fit(x).kneighbors()[1]] == labels[:, None]
    right = right[np.bincount(labels)[labels] > 1]
    assert ours["recall_at"] == {
        str(k): pytest.approx(right[:, :k].any(axis=1).mean()) for k in (1, 2, 4, 8)
    }

    whole = Part(features, labels, np.full(900, -1))
    parts = (Part(*(v[s] for v in whole)) for s in (slice(200), slice(200, None)))
    ours = retrieve(*parts).summary()
    expected = theirs.get_accuracy(x[:200], y[:200], x[200:], y[200:])
    assert [ours["map_at_r"], ours["rank1"], ours["map"]] == pytest.approx(
        [expected[name] for name in names], abs=1e-5
    )


@pytest.mark.parametrize(("width", "offset"), [(2, 0), (64, 3000)])
def test_features_too_close_for_float32_are_no_ties(width, offset):
    features, labels = clusters(3, 3000, 10, width, offset)
    if width == 2:
        features[:, 1] /= 100
    units = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
    search = neighbors.NearestNeighbors(n_neighbors=1).fit(units - units.mean(axis=0))
    nearest = search.kneighbors()[1][:, 0]
    result = leave_one_out(features, labels)
    np.testing.assert_equal(result.first_match == 1, labels[nearest] == labels)
    np.testing.assert_equal(
        labels[result.nearest[:, 0]] == labels, result.first_match == 1
    )


def test_all_pairs_keeps_no_table_of_pairs(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 1000)
    features, labels = clusters(0, rows=8000, classes=2)
    peak = peak_bytes(lambda: verification.all_pairs(features, labels))
    assert peak < 8000**2  # A quarter of the similarities as float32.


def test_fold_verdicts_match_a_search_over_thresholds():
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
        expected += list(similarity[~rest] > best)
    assert verification.fold_verdicts(similarity, same, folds).tolist() == expected


@pytest.mark.parametrize(("rows", "at_once"), [(8, 2**25), (400, 1), (3000, 50_000)])
def test_retrieval_agrees_with_scikit_learn(monkeypatch, rows, at_once):
    monkeypatch.setattr(retrieval, "SCORES_AT_ONCE", at_once)
    features, labels = clusters(2, rows=rows + 60)
    cameras = np.random.default_rng(0).integers(0, 3, len(labels))
    labels[60:][labels[60:] > 9] = -3  # Distractors, and so queries with no match.
    whole = Part(features, labels, cameras)
    query, gallery = (
        Part(*(v[s] for v in whole)) for s in (slice(60), slice(60, None))
    )
    result = retrieve(query, gallery)
    precisions, firsts = [], []
    similarity = metrics.pairwise.cosine_similarity(query.features, gallery.features)
    for row, scores in enumerate(similarity):
        match = gallery.labels == query.labels[row]
        kept = np.flatnonzero(~(match & (gallery.cameras == query.cameras[row])))
        order = kept[np.argsort(-scores[kept])]
        assert [r for r in result.nearest[row] if r >= 0] == order[:10].tolist()
        if match[kept].any():
            precisions.append(
                metrics.average_precision_score(match[kept], scores[kept])
            )
            firsts.append(match[order].argmax() + 1)
    summary = result.summary()
    assert summary["queries_without_match"] == 60 - len(firsts) >= 5
    assert summary["map"] == pytest.approx(np.mean(precisions), abs=1e-6)
    assert summary["cmc"] == [np.mean(np.less_equal(firsts, n)) for n in range(1, 51)]


def test_equal_features_retrieve_nothing_by_luck_of_order():
    gallery = Part(np.ones((4, 2), np.float32), np.array([0, 0, 1, 1]), np.full(4, -1))
    summary = retrieve(gallery, gallery).summary()
    assert summary["cmc"][:3] == [0, 0, 1]
    assert summary["map"] == pytest.approx((1 / 3 + 2 / 4) / 2)
    with pytest.raises(Error, match="another camera"):
        retrieve(*[gallery._replace(cameras=np.zeros(4, int))] * 2)


def test_open_set_identification_by_hand(monkeypatch):
    monkeypatch.setattr(identification, "lowest_stranger_rate", lambda _: 0.25)
    # Classes 0 and 2 are enrolled at 0 and 90 degrees, and class 1 is the strangers.
    degrees = [0, 5, 25, 80, 10, 20, 30, 40, 90, 105]
    labels = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2, 2])
    features = np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)
    result = open_set(features, labels, [0.1, 0.25, 0.5])
    assert [point["identified"] for point in result["at"]] == [None, 0.5, 0.75]
    assert result["at"][1]["threshold"] == pytest.approx(np.cos(np.radians(20)))


def test_a_label_is_doubted_against_the_rest_of_its_class():
    features = np.array([[1, 0], [0, 9], [0, 1], [0, 2], [-1, 0]], np.float32)
    own, other, to_other = classification.doubt_labels(
        features, np.array([0, 0, 1, 1, 2])
    )
    np.testing.assert_allclose(own, [0, 0, 1, 1, np.nan], atol=1e-6)
    assert other[1] == 1 and to_other[1] == pytest.approx(1)


def test_centers_carry_over_by_name_and_unstarted_ones_never_win():
    centers = Centers(["a", "b"], [[1, 2], [3, 4]]).for_classes(["b", "new", "a"])
    assert centers.vectors.tolist() == [[3, 4], [0, 0], [1, 2]]
    assert centers.table.search(-np.ones((1, 2), "f"), 3).rows.tolist() == [[2, 0, -1]]
    for classes, vectors in (("ab", [[1]]), ("aa", [[1], [2]]), ("a", [[np.nan]])):
        with pytest.raises(Error):
            Centers(classes, vectors)


def test_known_and_unknown_scores_are_told_apart_as_scikit_learn_does():
    random = np.random.default_rng(0)
    known, unknown = (random.normal(m, 1, n).round(1) for m, n in ((1, 333), (0, 200)))
    truth, scores = np.arange(533) < 333, np.hstack([known, unknown])
    far, tar, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)
    assert told_apart(known, unknown) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(truth, scores),
            "false_accepts": far[tar >= 0.95].min(),
        }
    )


@pytest.mark.parametrize("count", [19, 30, 200])
def test_a_threshold_keeps_the_share_even_from_few_scores(count):
    samples = np.random.default_rng(0).random((3000, count))
    kept = np.mean([1 - threshold_keeping(sample, 0.95) for sample in samples])
    assert 0.948 < kept < 0.95 + 1 / count


def test_whitening_inverts_the_ledoit_wolf_covariance(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK", 64)
    features, labels = clusters(0, width=20, offset=5)
    features = features @ np.random.default_rng(0).normal(size=(20, 20)).astype("f4")
    residuals = features - class_means(features, labels, 12)[labels]
    expected, shrinkage = covariance.ledoit_wolf(residuals.astype(float))
    found = whitening(features, labels)
    assert found.shrinkage == pytest.approx(shrinkage, rel=1e-4)
    np.testing.assert_allclose(
        found.matrix @ expected @ found.matrix, np.eye(20), 0, 1e-3
    )
    np.testing.assert_allclose(found(features).mean(axis=0), 0, atol=1e-4)
