"""The fit "face". Most tests use a stand-in for the detector, through real OpenCV."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image
from samples import encoded, face_scene, run_cli, write_detector

import centerloss
from centerloss import Error, preparation
from centerloss.data.batches import read_batches, read_pixels
from centerloss.data.faces import each_face, with_fit
from centerloss.data.images import ImageFormat
from centerloss.data.opening import open_images
from centerloss.preparation import prepare, prepare_face

pytest.importorskip("cv2")
PLAIN = ImageFormat(3, 112, 112)
TEMPLATE = np.array([38.29, 73.53, 56.03, 41.55, 70.73])
TEMPLATE = TEMPLATE + 1j * np.array([51.7, 51.5, 71.74, 92.37, 92.2])


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return write_detector(tmp_path_factory.mktemp("detector") / "noses.onnx")


def assert_is_face(pixels, kind, index=0):
    crop = PLAIN.load(face_scene(kind, index=index)[24:136, 16:128])
    assert np.abs(pixels.astype(int) - crop).mean() < 5


@pytest.mark.parametrize(("scale", "angle"), [(0.8, 0), (1, 20), (3, -15), (7.5, 5)])
@pytest.mark.parametrize("width", [112, 96])
def test_landmarks_land_on_the_template(scale, angle, width):
    points = (TEMPLATE - 56 - 56j) * scale * np.exp(1j * np.radians(angle)) + 500 + 450j
    rows, columns = np.ogrid[:900, :1000]
    distances = np.min([abs(columns + 1j * rows - point) for point in points], axis=0)
    dots = (255 * np.exp(-((distances / scale / 3) ** 2))).astype(np.uint8)
    face = prepare_face.Face(np.zeros(4), points)
    aligned = prepare_face.align(np.dstack([dots] * 3), face, width, 112)[..., 0]
    places = np.arange(width) + 1j * np.arange(112)[:, None]
    for point in TEMPLATE - (112 - width) / 2:
        weights = aligned * (abs(places - point) < 9)
        assert abs(np.average(places, weights=weights) - point) < 0.1


def test_convert_aligns_and_names_photos_without_one_face(detector, tmp_path):
    scenes = {"a/1": [1], "b/1": [2], "b/empty": [], "b/group": [1, 2]}
    for name, kinds in scenes.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(face_scene(*kinds)).save(tmp_path / f"in/{name}.png")
    arguments = "convert", "in", "out", "--fit=face", f"--detector={detector}"
    assert "no face" in run_cli(*arguments, cwd=tmp_path, status=1).stderr
    said = run_cli(*arguments, "--skip-unreadable", cwd=tmp_path).stderr
    assert "group.png: it shows 2 faces" in said
    data = centerloss.Dataset.open(tmp_path / "out")
    for label, pixels in zip(
        data.labels, read_pixels(data.source(), [0, 1], data.format), strict=True
    ):
        assert_is_face(pixels, label + 1)
    again = centerloss.convert(data, tmp_path / "again", like=data)["all"]
    assert sorted(again.hashes) == sorted(data.hashes)


def test_each_face_is_a_record_with_its_box(detector):
    format = with_fit(PLAIN, "face", detector)
    images = [face_scene(3, 4), face_scene(), face_scene(5)]
    faces = each_face(open_images(images, format), format)
    assert faces.rows.tolist() == [0, 0, 1, 2]
    first, second = (16, 24, 128, 136), (144, 24, 256, 136)
    assert faces.boxes == [first, second, None, first]
    (batch,) = read_batches(faces.source, format, skip_unreadable=True)
    assert batch.unreadable == {2: "cannot read image#1: it shows no face"}
    for pixels, kind in zip(batch.pixels, (3, 4, 5), strict=True):
        assert_is_face(pixels, kind)


def test_the_shipped_files_give_the_same_face(detector, tmp_path):
    format = with_fit(PLAIN, "face", detector)
    (tmp_path / "model.json").write_text(json.dumps({"format": asdict(format)}))
    (tmp_path / "a.png").write_bytes(encoded(face_scene(1)))
    for file in preparation.FILES:
        shutil.copy(file, tmp_path)
    script = """if True:
        import sys, numpy
        sys.modules["centerloss"] = None
        import prepare
        numpy.save("a.npy", prepare.load("a.png"))"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    shipped = np.load(tmp_path / "a.npy")[0]
    np.testing.assert_array_equal(PLAIN.load(shipped), format.load(tmp_path / "a.png"))


def test_a_wrong_detector_is_refused(tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"not a net")
    with pytest.raises(Error, match="is not YuNet's"):
        with_fit(PLAIN, "face", tmp_path / "a.onnx")
    with pytest.raises(Error, match="needs --fit face"):
        with_fit(PLAIN, "crop", tmp_path / "a.onnx")


def test_yunet_aligns_a_real_face_at_any_size_and_tilt():
    try:
        format = vars(with_fit(PLAIN, "face"))
    except Error as error:
        pytest.skip(str(error))
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photos = photo, photo.rotate(20), photo.reduce(4), photo.resize((2048, 2400))
    # YuNet's landmarks move by a pixel or two, so compare blocks of 8.
    aligned = [
        Image.fromarray(prepare.prepare(each, format)).reduce(8) for each in photos
    ]
    assert np.corrcoef([np.ravel(face) for face in aligned]).min() > 0.9
    for blank in ("white", "black"):
        with pytest.raises(prepare.ImageError, match="no face"):
            prepare.prepare(Image.new("RGB", (300, 200), blank), format)
