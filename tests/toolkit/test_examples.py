import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import font_manager
from PIL import Image
from samples import flags, pattern, run_caffe

import caffe
import centerloss
from centerloss.plots.figure import fonts_for

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"steps": 2, "width": 1, "weights": "none", "batch_size": 8}


def run_script(script, *arguments, cwd=None):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def run_small(script, *arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [EXAMPLES / script, *arguments, *flags(SMALL)]
    return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)


def test_mnist_trains_alike_under_the_binary_and_pycaffe(tmp_path):
    folder = tmp_path / "examples/mnist"
    folder.mkdir(parents=True)
    for file in EXAMPLES.glob("mnist/*.prototxt"):
        shutil.copy(file, folder)
    solver, model = folder / "solver.prototxt", folder / "lenet_iter_30.caffemodel"
    solver.write_text(re.sub(r"max_iter: \d+", "max_iter: 30", solver.read_text()))

    def features():
        net = caffe.Net(str(folder / "deploy.prototxt"), caffe.TEST, weights=str(model))
        net.forward(data=np.ones((1, 1, 28, 28), np.float32))
        model.unlink()
        return net.blobs["feature"].data.copy()

    run_script("mnist/prepare.py", cwd=tmp_path)
    log = run_caffe("train", "-solver", solver, cwd=tmp_path).stderr
    assert re.search(r"center_loss = \S+ \(\* 0.1 =", log)
    shutil.copy(model, folder / "lenet_iter_1500.caffemodel")
    run_script("mnist/plot.py", cwd=tmp_path)
    assert (folder / "features.png").stat().st_size > 10_000
    from_binary = features()
    checked = run_script("mnist/check_gradients.py", cwd=tmp_path)
    assert re.search(r"^center_loss +feature\S* +\d\.\de-0[3-9]$", checked, re.M)
    assert "center of 9" in run_script("mnist/train.py", cwd=tmp_path)
    np.testing.assert_allclose(features(), from_binary, rtol=1e-4)


def test_the_animation_has_a_frame_for_each_check(tmp_path):
    run_script("mnist/animate.py", tmp_path, 3)
    with Image.open(tmp_path / "features.gif") as movie:
        assert movie.n_frames == 3


def test_the_handwriting_prototxts_are_the_builders():
    for name, text in runpy.run_path(EXAMPLES / "hccr/prototxts.py")["texts"]().items():
        assert (EXAMPLES / f"hccr/{name}.prototxt").read_text() == text


def test_the_handwriting_recipe_runs_on_3755_synthetic_classes(tmp_path):
    families = fonts_for(["啊"])
    if len(families) < 2:
        pytest.skip("no installed font has Chinese characters")
    archive = tmp_path / "glyphs.zip"
    run_script("hccr/synthetic.py", font_manager.findfont(families[1]), archive, 2)
    printed = run_small("hccr/run.sh", archive, archive, tmp_path)
    assert "7,510 images of 3,755 classes" in printed
    assert centerloss.Model(tmp_path / "run").centers.vectors.shape == (3755, 32)


def test_the_reid_recipe_trains_and_compares_on_markets_layout(tmp_path):
    market = tmp_path / "market"
    for folder, people, cameras in (
        ("bounding_box_train", (1, 2, 3), (1, 2, 3)),
        ("query", (4, 5), (1,)),
        ("bounding_box_test", (0, 4, 5), (2, 3)),
    ):
        (market / folder).mkdir(parents=True)
        for person, camera in itertools.product(people, cameras):
            name = f"{person:04}_c{camera}s1_000100_00.jpg"
            Image.fromarray(pattern(person, camera)).save(market / folder / name)
    assert "2 queries against 6 images" in run_small("reid/run.sh", market, tmp_path)
    options = {"recipe": EXAMPLES / "reid/recipe.toml", "lambdas": [0.001], **SMALL}
    result = centerloss.compare(tmp_path / "compared", tmp_path / "data", **options)
    trained = centerloss.evaluate(tmp_path / "run", tmp_path / "data")["retrieval"]
    assert result["summary"][0]["figures"]["mAP"]["mean"] == trained["map"]


def test_the_face_recipe_trains(data, tmp_path):
    recipe = EXAMPLES / "faces/recipe.toml"
    model = centerloss.train(data, tmp_path / "run", recipe=recipe, **SMALL)
    assert model.embed(data / "test").shape == (56, 512)
