"""Caffe's tools write a whole and right result, or nothing and the cause."""

from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image
from rig import (
    center_loss,
    close,
    data_layer,
    image_layer,
    inputs,
    linear,
    make_net,
    random_batch,
    run,
    run_caffe,
    write_images,
    write_lmdb,
    write_solver,
)

import caffe
from caffe.proto import caffe_pb2

TOOLS = Path(caffe.__file__).with_name("bin")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Three small pictures and a larger one, databases, a net and its model."""
    monkeypatch.chdir(tmp_path)
    Path("list").write_text("\n".join(write_images(Path(), 3)))
    Image.new("RGB", (5, 4)).save("wide.png")
    Path("mixed").write_text("face 0.png 0\nwide.png 1\n")
    Path("nothing").write_text("# To be written.\n")
    write_lmdb(Path("db"), *random_batch(0))
    write_lmdb(Path("empty"), [], [])
    write_lmdb(Path("ragged"), [np.ones(3), np.ones(4)], [0, 1])
    with lmdb.open("text") as db, db.begin(write=True) as writer:
        writer.put(b"key", b"no datum")
    make_net(Path(), data_layer("db", 4) + linear("a", "x", 2)).save("model")
    Path("deploy").write_text(inputs() + linear("a", "x", 2))


def tool(line):
    name, *arguments = line.split()
    return run(TOOLS / name, *arguments)


def records(name):
    with lmdb.open(name, readonly=True, lock=False) as db, db.begin() as reader:
        return [caffe_pb2.Datum.FromString(value) for _, value in reader.cursor()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("convert_imageset ./ list db", "'db' already exists"),
        ("convert_imageset ./ list no/folder", "No such file"),
        ("convert_imageset wrong/ list out", "None of the images"),
        ("convert_imageset -resize_width 2 ./ list out", "both -resize_height"),
        ("convert_imageset -check_size ./ mixed out", "wide.png is 3 x 4 x 5"),
        ("convert_imageset -check_size -encoded ./ mixed out", "wide.png is 3 x 4 x 5"),
        ("compute_image_mean empty out", "'empty' is empty"),
        ("compute_image_mean ragged out", "'00000001' is 4 x 1 x 1"),
        ("compute_image_mean text out", "'key' of 'text' is not a Datum"),
        ("extract_features model net.prototxt a out none lmdb", "batches is 'none'"),
        ("extract_features model net.prototxt a,x out,db 1 lmdb", "already exists"),
        ("extract_features model net.prototxt a,x out,out 1 lmdb", "of its own"),
        ("extract_features model net.prototxt b out 1 lmdb", "blob name b"),
        ("extract_features model deploy a out 1 lmdb", "has an Input layer"),
        ("upgrade_net_proto_text nothing out", "only comments"),
        ("upgrade_solver_proto_text nothing out", "only comments"),
        ("upgrade_net_proto_binary list out", "not a caffemodel"),
        ("caffe test -model deploy -weights model -iterations 0", "1 or more"),
        ("caffe time", "Give -model"),
    ],
)
def test_refusal_names_the_cause_and_leaves_nothing(line, cause):
    before = sorted(Path().rglob("*"))
    result = tool(line)
    assert result.returncode == 1
    assert cause in result.stderr.splitlines()[-1]
    assert "Check failed" not in result.stderr
    assert sorted(Path().rglob("*")) == before


def test_convert_counts_what_it_leaves_out():
    Path("face 1.png").write_text("not a picture")
    result = tool(f"convert_imageset {Path.cwd()} list out/")
    assert "Left out 1 of 3 images" in result.stderr
    assert [datum.label for datum in records("out")] == [0, 2]


def test_mean_of_values_that_a_float_sum_would_lose():
    write_lmdb(Path("many"), np.array([[2.0**24]] + [[1.0]] * 999), [0] * 1000)
    assert tool("compute_image_mean many mean").returncode == 0
    mean = caffe_pb2.BlobProto.FromString(Path("mean").read_bytes())
    assert mean.data[0] == np.float32((2**24 + 999) / 1000)


def test_features_need_only_their_own_layers_weights():
    layers = data_layer("db", 4) + linear("new", "x", 2) + linear("a", "x", 2)
    net = make_net(Path(), layers)
    net.copy_from("model")
    assert tool("extract_features model net.prototxt a out 2 LMDB").returncode == 0
    expected = random_batch(0)[0] @ net.params["a"][0].data.T
    close([datum.float_data for datum in records("out")], expected)
    assert (
        "for: new." in tool("extract_features model net.prototxt new o 2 lmdb").stderr
    )


@pytest.mark.parametrize(
    ("layer", "extra", "cause"),
    [
        (data_layer("ragged", 2), "", "is 4 x 1 x 1.*first is 3 x 1 x 1"),
        (image_layer("mixed", 2), "", "is 3 x 4 x 5.*Resize"),
        (data_layer("text", 2), "", "not a Datum"),
        (data_layer("db", 0), "", "batch_size"),
        (data_layer("db", 2), "crop_size: 2", "too small for crop_size 2"),
        (data_layer("db", 2), "mean_file: 'list'", "list is not a mean file"),
        (data_layer("db", 2), "mean_file: 'mean'", "mean in mean is 1 x 2 x 2"),
    ],
    ids=lambda value: "" if "layer {" in value else value,
)
def test_data_that_does_not_fit(layer, extra, cause):
    mean = caffe.io.array_to_blobproto(np.ones((1, 1, 2, 2)))
    Path("mean").write_bytes(mean.SerializeToString())
    layer = layer.replace(" data_param", f" transform_param {{ {extra} }} data_param")
    with pytest.raises(caffe.Error, match=cause):
        make_net(Path(), layer).forward()


def test_train_with_no_max_iter_writes_no_model():
    result = run_caffe(
        "train", "-solver", write_solver(Path(), inputs() + center_loss())
    )
    assert "has no max_iter" in result.stderr
    assert not list(Path().glob("run*"))
