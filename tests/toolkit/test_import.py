"""A net from elsewhere becomes a run that computes what Caffe does."""

import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from samples import TINY, face_scene, pattern, run_cli, write_detector

import caffe
import centerloss
from centerloss import Error, Model
from centerloss.interchange.onnx_import import import_onnx
from centerloss.nets import weights
from centerloss.preparation import prepare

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
        stock = caffe.Net(deploy, caffe.TEST, weights=tmp_path / "out/model.caffemodel")
        close(in_caffe(stock, "f"), expected)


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
        ({"scale": [1, 0, 1]}, "other than 0"),
        ({"mean": "absent.binaryproto"}, "cannot read the mean image"),
        ({"mean": np.ones((3, 20, 20))}, "pass --resize 20x20"),
    ],
)
def test_refusals(tmp_path, changes, message):
    files, _ = write_net(tmp_path, INPUT + BODY)
    with pytest.raises(Error, match=message):
        centerloss.import_model(*files, **GIVEN | changes)
    assert not files[2].exists()


@pytest.mark.parametrize("rgb", [False, True])
@pytest.mark.parametrize("body", [BODY, linear("x", "f", 4)], ids=["folded", "a layer"])
def test_a_scale_for_each_channel(tmp_path, rgb, body):
    files, net = write_net(tmp_path, INPUT + body)
    options = ["--mean", "90,120,150", "--scale", "0.01,0.02,0.04", *["--rgb"] * rgb]
    run_cli("import", *files, "--feature", "f", *options)
    planes = IMAGES.transpose(0, 3, 1, 2)[:, :: 1 if rgb else -1]
    mean, scale = np.reshape([[90, 120, 150], [0.01, 0.02, 0.04]], (2, 3, 1, 1))
    expected = net.forward_all(x=(planes - mean) * scale)["f"]
    close(Model(files[2]).embed(IMAGES), expected)
    close(in_onnx(Model(files[2]), tmp_path)[0], expected)
    assert ("colours" in Model(files[2]).layer_weights) == (body != BODY)


@pytest.mark.parametrize("mean", ["mean_value: 128", 'mean_file: "nets/mean.pb"'])
@pytest.mark.parametrize(("size", "tolerance"), [((21, 16), 1e-4), ((64, 50), 0.01)])
def test_caffe_resizes_and_then_crops(tmp_path, monkeypatch, mean, size, tolerance):
    """Where there is resizing, pixels may differ by one level from OpenCV's."""
    monkeypatch.chdir(tmp_path)
    random, names = np.random.default_rng(0), ["0.png", "1.png", "2.png"]
    for name in names:
        pixels = random.integers(0, 256, (*size[::-1], 3), np.uint8)
        Image.fromarray(pixels).save(name)
    (tmp_path / "list").write_text("".join(f"{name} 0\n" for name in names))
    (folder := tmp_path / "nets").mkdir()
    image = caffe.io.array_to_blobproto(random.uniform(60, 200, (1, 3, 16, 21)))
    (folder / "mean.pb").write_bytes(image.SerializeToString())
    listed = 'source: "list" batch_size: 3 new_height: 16 new_width: 21'
    settings = f"""transform_param {{ crop_size: 12 scale: 0.01 {mean} }}
        image_data_param {{ {listed} }}"""
    files, net = write_net(folder, layer("ImageData", "", "x y", settings) + BODY)
    expected = net.forward()["f"]
    monkeypatch.chdir(folder)  # From here, the mean is only beside the prototxt.
    model = centerloss.import_model(*files, feature="f")
    found = model.embed([tmp_path / name for name in names])
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


def test_a_crop_from_images_of_unknown_size(tmp_path):
    files, net = write_net(tmp_path, INPUT.replace("16", "13") + BODY)
    transform = "transform_param { crop_size: 13 } include { phase: TRAIN }"
    files[0].write_text(layer("Data", "", "x y", transform) + BODY)
    with pytest.raises(Error, match=r"crop_size of 13.*--resize"):
        centerloss.import_model(*files, feature="f")
    model = centerloss.import_model(*files, feature="f", resize=(13, 16))
    middle = IMAGES[:, 1:14].transpose(0, 3, 1, 2)[:, ::-1]
    expected = net.forward_all(x=middle.astype(np.float32))["f"]
    close(model.embed(IMAGES) / 100, expected / 100)


def test_batch_norm_uses_its_stored_statistics(tmp_path):
    def text(stored):
        settings = f"batch_norm_param {{ use_global_stats: {stored} }}"
        return (
            INPUT + CONV + layer("BatchNorm", "c", "c", settings) + linear("c", "f", 4)
        )

    files, net = write_net(tmp_path, text("true"))
    files[0].write_text(text("false"))
    model = centerloss.import_model(*files, **GIVEN)
    close(model.embed(IMAGES), in_caffe(net, "f"))
    net.params["BatchNorm-c"][2].data[...] = 0
    net.save(files[1])
    with pytest.raises(Error, match="no stored statistics"):
        centerloss.import_model(*files, **GIVEN, overwrite=True)


@pytest.mark.parametrize("batch", [1, 5])
def test_a_batch_size_in_the_layers(tmp_path, batch):
    def text(first, point):
        return (
            INPUT.replace("9", str(batch))
            + CONV
            + layer("Flip", "c", "m")
            + layer("Concat", "c m", "both", "concat_param { axis: 0 }")
            + layer("Slice", "both", "a b", f"slice_param {{ axis: 0 {point} }}")
            + layer("Eltwise", "a b", "e")
            + layer("Reshape", "e", "f", f"reshape_param {{ shape {{ {first} }} }}")
        )

    files, net = write_net(tmp_path, text("dim: [0, -1]", ""))
    files[0].write_text(text(f"dim: [{batch}, -1]", f"slice_point: {batch}"))
    model, expected = centerloss.import_model(*files, **GIVEN), in_caffe(net, "f")
    close(model.embed(IMAGES), expected)
    close(model.embed(IMAGES[:2]), expected[:2])


def test_a_net_that_mixes_its_images_is_refused(tmp_path):
    mixing = layer("Softmax", "c", "f", "softmax_param { axis: 0 }")
    files, _ = write_net(tmp_path, INPUT + CONV + mixing)
    with pytest.raises(Error, match="other images in its batch"):
        centerloss.import_model(*files, **GIVEN)
    assert not files[2].exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",\n;\n \n", [",", ";", " "]),
        ('tench, Tinca tinca\r\na|\r\n"', ["tench, Tinca tinca", "a|", '"']),
        ('a,,\n"b, ""c""",,\n,,\n007,,\n', ["a", 'b, "c"', "007"]),
        ("\n a \r\rb\t\r  \rc\u2028d", ["a", "b", "c\u2028d"]),
        ("class 1\nclass 3\nclass 2", ["class 1", "class 3", "class 2"]),
        ("name\na\nb\nc", "4 names, starting with 'name'"),
        ("a\nb\na", "'a' 2 times"),
        ("a,2\nb,0\nc,1", "not in that order"),
    ],
)
def test_class_names_as_they_are_written(tmp_path, text, expected):
    head = linear("f", "s", 3) + layer("Softmax", "s", "p")
    files, _ = write_net(tmp_path, INPUT + BODY + head)
    (names := tmp_path / "names.txt").write_bytes(text.encode())
    if isinstance(expected, str):
        with pytest.raises(Error, match=expected):
            centerloss.import_model(*files, **GIVEN, classes=names)
    else:
        model = centerloss.import_model(*files, **GIVEN, classes=names)
        assert model.classes == expected


def test_what_a_run_saw_follows_its_weights(trained, photos, tmp_path):
    run = Model(trained).run
    given = {"feature": "feature", "mean": run.mean, "scale": run.scale}
    away = shutil.copy(run.model, tmp_path)
    for weights_file, known in ((run.model, True), (away, False)):
        files = trained / "deploy.prototxt", weights_file, tmp_path / str(known)
        model = centerloss.import_model(*files, **given)
        assert model.run.history_known == known
        assert (model.classes == run.classes) == known
        seen = model.run.seen()
        assert np.array_equal(seen.hashes, run.seen().hashes) if known else not seen


def test_faces_are_aligned_as_the_exported_files_do_it(tmp_path):
    files, _ = write_net(tmp_path, INPUT.replace("13", "16") + BODY)
    write_detector(detector := tmp_path / "detector.onnx")
    options = ["--mean", 128, "--scale", 0.01, "--fit", "face", "--detector", detector]
    run_cli("import", *files, "--feature", "f", *options)
    model, scene = Model(files[2]), face_scene(3)
    model.export(out := tmp_path / "out")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    found = session.run(None, {"images": prepare.load(scene, out / "model.json")})[0]
    close(found, model.embed(scene))
    close(import_onnx(out / "model.onnx", tmp_path / "again").embed(scene), found)


@pytest.mark.parametrize("limit", [0, 10_000])
def test_caffe_reads_weights_written_from_arrays(tmp_path, monkeypatch, limit):
    """Past the limit they are written as HDF5."""
    files, net = write_net(tmp_path, INPUT + CONV)
    monkeypatch.setattr(weights, "BINARYPROTO_VALUES", limit)
    doubled = [2 * blob.data for blob in net.params["Convolution-c"]]
    weights.write_weights(files[1], {"Convolution-c": doubled})
    net = caffe.Net(files[0], caffe.TEST, weights=files[1])
    np.testing.assert_equal([b.data for b in net.params["Convolution-c"]], doubled)
