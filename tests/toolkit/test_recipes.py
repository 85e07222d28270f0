"""Settings, their TOML form, and the heads that the losses build."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses as peers
from samples import TINY, run_cli
from torch.nn import functional as F

import caffe
import centerloss
from caffe import layers as L
from centerloss import Error, Recipe
from centerloss.nets import loading
from centerloss.recipe import with_recipe


def test_the_constructor_gives_the_backbones_defaults():
    recipe = Recipe(backbone="resnet50", batch_size=8)
    assert (recipe.width, recipe.loss_weight, recipe.batch_size) == (64, 0.001, 8)
    assert Recipe(optimizer="adam").rate == 0.002
    assert Recipe(optimizer="adam", rate=0.05).rate == 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 2}, "alpha is 2"),
        ({"loss_weight": float("nan")}, "lambda"),
        ({"batch_size": 0}, "batch_size"),
        ({"rate": "fast"}, "rate is 'fast'"),
        ({"drop_at": [2000]}, "shares of the run"),
        ({"backbone": "vgg"}, "one of convnet"),
        ({"lamda": 1}, "unknown settings: lamda"),
        ({"augment": "mirror,blur"}, "one of affine"),
        ({"loss": "softmax+centre"}, "no loss 'centre'"),
        ({"loss": "softmax+cosface"}, "choose one"),
        ({"loss": "center"}, "alone"),
        ({"loss": "softmax+center:weight=1"}, "--lambda"),
        ({"loss": "triplet:scale=3"}, "it has weight, margin, unit"),
        ({"loss": "cosface:margin=-1"}, "0 or more"),
        ({"loss": "triplet", "neck": True}, "has none"),
        ({"loss": "triplet", "batch_size": 30}, "multiple of 4"),
        ({"last_stride": 1}, "for a ResNet"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    data, tmp_path, settings, message
):
    with pytest.raises(Error, match=message):
        centerloss.train(data, tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_file_as_people_type_it_and_options_over_it(tmp_path):
    path = tmp_path / "mine.toml"
    lines = [
        'Loss = "Triplet : margin=3e-1 + center"',
        "lambda = 0.5",
        "batch-size = 8",
        'augment = "mirror, Color"',
        'steps = "7"',
    ]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert Recipe.read(path) == Recipe(
        loss="triplet:margin=0.3+center",
        loss_weight=0.5,
        batch_size=8,
        augment=["colour", "mirror"],
        steps=7,
    )
    recipe = Recipe(**with_recipe(path, {"batch_size": 12, "epochs": 100}))
    assert recipe.sized_for(120).steps == 1000
    for text, message in (
        ("rate = 0,1", "line 1"),
        ("[train]", "settings: train"),
        ("", "no settings"),
    ):
        path.write_text(text)
        with pytest.raises(Error, match=f"mine.toml: .*{message}"):
            Recipe.read(path)


@pytest.mark.parametrize(
    ("text", "augment"),
    [
        ("mirror = true", ("mirror",)),
        ('mirror = true\naugment = ["mirror", "crop"]', ("crop", "mirror")),
        ('mirror = true\naugment = "crop"', ("crop", "mirror")),
        ("mirror = false\naugment = []", ()),
    ],
)
def test_a_version2_recipe_keeps_its_mirror(tmp_path, text, augment):
    (tmp_path / "old.toml").write_text(text)
    assert Recipe.read(tmp_path / "old.toml").augment == augment


def test_a_runs_recipe_trains_the_same_model(data, tmp_path):
    settings = TINY | {"steps": 8, "loss": "arcface+triplet", "augment": ["affine"]}
    first = centerloss.train(data, tmp_path / "a", seed=3, **settings)
    run_cli("train", data, tmp_path / "b", "--recipe", tmp_path / "a/recipe.toml")
    assert (
        tmp_path / "b/model.caffemodel"
    ).read_bytes() == first.run.model.read_bytes()


def run_head(**settings):
    """A head's TRAIN net after a pass, and its features and labels as tensors."""
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Input(shape=[{"dim": [12, 5]}, {"dim": [12]}], ntop=2)
    centerloss.add_joint_head(spec, spec.x, spec.y, 6, init="zero", **settings)
    with loading.as_file(spec.to_proto()) as path, loading.caffe_log():
        net = caffe.Net(str(path), caffe.TRAIN)
    x = np.random.default_rng(0).normal(2, 3, (12, 5)).astype("f4")
    y = np.arange(12) % 4
    net.forward(x=x, y=y.astype("f4"))
    return net, torch.from_numpy(x), torch.from_numpy(y)


@pytest.mark.parametrize(
    ("name", "peer", "margin"),
    [("cosface", peers.CosFaceLoss, 0.2), ("arcface", peers.ArcFaceLoss, 11.459156)],
)
def test_a_margin_head_is_its_papers_loss(name, peer, margin):
    net, x, y = run_head(loss=f"{name}:margin=0.2:scale=9:weight=3")
    theirs = peer(6, 5, margin=margin, scale=9)  # ArcFace's margin is in degrees.
    theirs.W.data = torch.from_numpy(net.params["classifier"][0].data.T.copy())
    expected = theirs(x, y).item()
    assert net.blobs[f"{name}_loss"].data == pytest.approx(expected, 1e-4)
    weights = net.blob_loss_weights
    assert (weights[f"{name}_loss"], weights["center_loss"]) == (3, 0)


def test_each_loss_lies_on_its_side_of_the_neck():
    loss = "softmax+center+triplet:unit=no"
    net, x, y = run_head(loss=loss, neck=True, smoothing=0.1, loss_weight=0.25)
    (rows,) = net.params["classifier"]
    scores = F.batch_norm(x, None, None, training=True) @ torch.from_numpy(rows.data).T
    distances, same = torch.cdist(x, x), y[:, None] == y
    gaps = (distances * same).amax(1) - distances.masked_fill(same, 1e9).amin(1)
    np.testing.assert_allclose(net.blobs["classifier"].data, scores, atol=1e-6)
    for name, expected in {
        "softmax_loss": F.cross_entropy(scores, y, label_smoothing=0.1),
        "triplet_loss": (gaps + 0.2).relu().mean(),
        "center_loss": x.square().sum() / 24,
    }.items():
        assert net.blobs[name].data == pytest.approx(expected.item(), 1e-4)
    assert net.blob_loss_weights["center_loss"] == 0.25


def test_a_sampled_head_scores_that_many_classes():
    net, _, _ = run_head(sampled_classes=5)
    assert net.blobs["classifier"].shape == (12, 5)
    assert net.params["classifier"][0].shape == (6, 5)
