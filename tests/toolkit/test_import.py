"""A net from elsewhere becomes a run that computes what Caffe does."""

import numpy as np
import onnxruntime
import pytest
from samples import TINY, pattern, run_cli

import caffe
import centerloss
from centerloss import Error, Model

IMAGES = np.stack([pattern(kind, 0)[:, :13] for kind in range(5)])
INPUT = 'input: "x" input_dim: [9, 3, 16, 13]\n'
GIVEN = {"feature": "f", "mean": [90, 120, 150], "scale": 0.02}


def layer(kind, bottoms, tops, settings="", name=None):
    wires = [f'bottom: "{x}"' for x in bottoms.split()]
    wires += [f'top: "{x}"' for x in tops.split()]
    name = name or f"{kind}-{tops}"
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def linear(bottom, top, width, more=""):
    return layer(
        "InnerProduct",
        bottom,
        top,
        f"inner_product_param {{ num_output: {width} {more} }}",
    )


def pool(settings):
    return layer("Pooling", "c", "f", f"pooling_param {{ {settings} }}")


def conv(settings, kind="Convolution", bottom="c", top="f"):
    return layer(kind, bottom, top, f"convolution_param {{ {settings} }}")


CONV = conv("num_output: 6 kernel_size: 3", bottom="x", top="c")
BODY = CONV + layer("PReLU", "c", "c") + linear("c", "f", 4)
CENTERS = layer("CenterLoss", "f y", "loss", "center_loss_param { num_output: 7 }")
LABELS = layer("Input", "", "y", "input_param { shape { dim: 9 } }")
SOFTMAX = layer("SoftmaxWithLoss", "s y", "softmax")


def write_net(folder, text):
    """The files of a net with random weights, and that net in Caffe."""
    prototxt, caffemodel = folder / "net.prototxt", folder / "net.caffemodel"
    prototxt.write_text(text)
    net, rng = caffe.Net(prototxt, caffe.TEST), np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            values = rng.normal(size=blob.shape) / np.sqrt(
                blob.count / max(1, blob.num)
            )
            blob.data[...] = abs(values) + 0.1 if "BatchNorm" in name else values
    net.save(caffemodel)
    return (prototxt, caffemodel, folder / "run"), net


def in_caffe(net, blob, order=slice(None, None, -1)):
    planes = IMAGES.transpose(0, 3, 1, 2)[:, order]
    net.blobs["x"].reshape(*planes.shape)
    net.blobs["x"].data[...] = (planes - np.reshape(GIVEN["mean"], (3, 1, 1))) * 0.02
    if "y" in net.blobs:
        net.blobs["y"].reshape(len(planes))
    net.forward()
    return net.blobs[blob].data.reshape(len(planes), -1)


def in_onnx(model, folder):
    model.export(folder / "out")
    session = onnxruntime.InferenceSession(folder / "out/model.onnx")
    return session.run(None, {"images": IMAGES})


def close(found, expected):
    assert expected.std() > 0.001
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


PIECES = [
    *(
        layer(kind, "c", "f")
        for kind in ("AbsVal", "BNLL", "Sigmoid", "TanH", "Dropout")
    ),
    *(layer(kind, "c", "f") for kind in ("Flatten", "Softmax", "Bias", "BatchNorm")),
    layer("ReLU", "c", "f", "relu_param { negative_slope: 0.1 }"),
    layer("PReLU", "c", "f", "prelu_param { channel_shared: true }"),
    layer("ELU", "c", "f", "elu_param { alpha: 0.5 }"),
    layer("Swish", "c", "f", "swish_param { beta: 2 }"),
    layer("Clip", "c", "f", "clip_param { min: -0.1 max: 0.5 }"),
    layer("Power", "c", "f", "power_param { power: 2 scale: 0.5 shift: 1 }"),
    layer("LRN", "c", "f", "lrn_param { local_size: 3 alpha: 0.3 k: 2 }"),
    layer("Reshape", "c", "f", "reshape_param { shape { dim: [0, 3, -1] } }"),
    layer("Scale", "c", "f", "scale_param { bias_term: true axis: 2 }"),
    layer("Scale", "c", "f", "scale_param { num_axes: 0 min_value: 3 }"),
    linear("c", "gate", 6) + layer("Scale", "c gate", "f", "scale_param { axis: 0 }"),
    linear("c", "f", 5, "transpose: true bias_term: false"),
    linear("c", "f", 5, "normalize: true"),
    conv("num_output: 4 kernel_h: 3 kernel_w: 1 stride: [2, 1] pad_h: 1 pad_w: 0"),
    conv("num_output: 4 kernel_size: 3 dilation: 2 group: 2 bias_term: false"),
    conv("num_output: 4 kernel_size: 4 stride: 2 pad: 1 group: 2", "Deconvolution"),
    conv("num_output: 1 kernel_size: 3 stride: 2 pad: 1", "ConvolutionDepthwise"),
    pool("pool: AVE global_pooling: true"),
    *(
        pool(
            f"pool: {kind} kernel_size: {size} stride: 2 pad: {pad} round_mode: {mode}"
        )
        for kind in ("MAX", "AVE")
        for size, pad in ((2, 0), (3, 0), (3, 1), (2, 1))
        for mode in ("CEIL", "FLOOR")
    ),
    layer("Slice", "c", "a b", "slice_param { slice_point: 2 }")
    + layer("Concat", "b a", "f"),
    *(
        layer("TanH", "c", "t")
        + layer("Eltwise", "c t", "f", f"eltwise_param {{ {how} }}")
        for how in ("coeff: [1, -2]", "operation: PROD", "operation: MAX")
    ),
    layer("Normalize", "c", "f", "normalize_param { coeff: 3 }"),
    layer("Normalize", "c", "f", 'normalize_param { normalize_type: "L1" }'),
    layer("L2Norm", "c", "f"),
    layer("ShuffleChannel", "c", "f", "shuffle_channel_param { group: 2 }"),
    layer("Flip", "c", "m")
    + layer("Concat", "c m", "both", "concat_param { axis: 0 }")
    + layer("Slice", "both", "a b", "slice_param { axis: 0 }")
    + layer("Eltwise", "a b", "f"),
]


@pytest.mark.parametrize("piece", PIECES, ids=range(len(PIECES)))
def test_each_layer_comes_in_and_goes_out(tmp_path, piece):
    files, net = write_net(tmp_path, INPUT + CONV + piece)
    model, expected = centerloss.import_model(*files, **GIVEN), in_caffe(net, "f")
    close(model.embed(IMAGES), expected)
    close(in_onnx(model, tmp_path)[0], expected)
    if (deploy := tmp_path / "out/deploy.prototxt").exists():
        weights = tmp_path / "out/model.caffemodel"
        close(in_caffe(caffe.Net(deploy, caffe.TEST, weights=weights), "f"), expected)


@pytest.mark.parametrize(
    "head",
    [
        linear("f", "s", 7),
        layer("Normalize", "f", "u")
        + linear("u", "cos", 7, "normalize: true bias_term: false")
        + layer(
            "LabelSpecificAdd", "cos y", "m", "label_specific_add_param { bias: -0.3 }"
        )
        + layer("Scale", "m", "s", "scale_param { num_axes: 0 }"),
    ],
    ids=["softmax", "margin"],
)
def test_classifier_and_centers_come_along(tmp_path, head):
    files, net = write_net(tmp_path, INPUT + LABELS + BODY + head + SOFTMAX + CENTERS)
    (tmp_path / "names").write_bytes("\ufeffa\r\nb\r\n\r\nc\nd e\n啊\nf\ng".encode())
    options = ["--mean", "90,120,150", "--scale", 0.02, "--classes", tmp_path / "names"]
    run_cli("import", *files, "--feature", "f", *options)
    model, scores = Model(files[2]), in_caffe(net, "s")
    assert model.classes == ["a", "b", "c", "d e", "啊", "f", "g"]
    np.testing.assert_equal(
        model.centers.vectors, net.params["CenterLoss-loss"][0].data
    )
    names = [found[0].name for found in model.predict(IMAGES)]
    assert names == [model.classes[label] for label in scores.argmax(axis=1)]
    close(in_onnx(model, tmp_path)[1], scores)


def test_centers_that_only_the_caffemodel_knows(tmp_path):
    head = linear("f", "s", 7) + SOFTMAX + CENTERS
    files, net = write_net(tmp_path, INPUT + LABELS + BODY + head)
    files[0].write_text(INPUT + BODY)
    model = centerloss.import_model(*files, **GIVEN, rgb=True)
    np.testing.assert_equal(
        model.centers.vectors, net.params["CenterLoss-loss"][0].data
    )
    close(model.embed(IMAGES), in_caffe(net, "f", order=slice(None)))


def test_a_data_layer_gives_the_preprocessing(tmp_path):
    files, net = write_net(tmp_path, INPUT + BODY)
    transform = "transform_param { mean_value: [90, 120, 150] scale: 0.02 }"
    files[0].write_text(layer("Data", "", "x y", transform) + BODY + CENTERS)
    with pytest.raises(Error, match="pass --size"):
        centerloss.import_model(*files, feature="f")
    model = centerloss.import_model(*files, feature="f", size=(13, 16))
    close(model.embed(IMAGES), in_caffe(net, "f"))
    assert model.classes == []


def test_evaluating_and_fine_tuning(tmp_path, photos):
    files, _ = write_net(tmp_path, INPUT + BODY)
    model = centerloss.import_model(*files, **GIVEN)
    before = centerloss.evaluate(model, photos / "new")["new"]["scatter"]
    data = centerloss.convert(photos / "new", tmp_path / "data", like=files[2])["all"]
    settings = {"steps": TINY["steps"], "batch_size": 16, "rate": 0.01}
    tuned = centerloss.train(data, tmp_path / "tuned", weights=files[2], **settings)
    after = centerloss.evaluate(tuned, photos / "new")["trained"]["scatter"]
    assert after < before / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feature": "fc5"}, "no blob 'fc5'; its last are x, c, f"),
        ({"mean": None}, "Pass --mean and --scale"),
        ({"mean": [1, 2]}, "one for each channel"),
        ({"size": 20}, "InnerProduct-f are missing or of another size.*20x20"),
        ({"classes": ["a"]}, "has 0 classes"),
    ],
)
def test_refusals(tmp_path, changes, message):
    files, _ = write_net(tmp_path, INPUT + BODY)
    with pytest.raises(Error, match=message):
        centerloss.import_model(*files, **GIVEN | changes)
    assert not files[2].exists()
