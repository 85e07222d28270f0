"""Labelled data that a Python caller holds, and labels that a file corrects."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import contents, run_cli, write_folders

import centerloss
from centerloss import Dataset, Error
from centerloss.data.conversion import as_datasets
from centerloss.files import write_csv


def test_every_form_of_images_gives_the_folders_data_set(photos, tmp_path):
    torch = pytest.importorskip("torch")
    files = sorted(photos.glob("new/*/*.png"))
    names = [file.parent.name for file in files]
    pictures = [Image.open(file).copy() for file in files]
    array = np.array(pictures)
    frame = pd.DataFrame({"age": 1, "file": files, "Person": names})
    expected = sorted(contents(as_datasets(photos / "new", tmp_path / "folder")["all"]))
    for number, data in enumerate(
        [
            (files, names),
            (pictures, np.array(names)),
            (list(array), pd.Series(names, dtype="category")),
            (torch.tensor(array).permute(0, 3, 1, 2), names),
            (torch.tensor(array / 255, requires_grad=True), names),
            (frame["file"], frame["Person"]),
            frame,
            pd.DataFrame({"pixels": list(array), "label": names}),
        ]
    ):
        found = as_datasets(data, tmp_path / str(number))["all"]
        assert sorted(contents(found)) == expected, number


def test_a_frame_of_numbers_is_vectors(tmp_path):
    values, labels = np.arange(12.0).reshape(6, 2), [3, 3, 5, 5, 3, 5]
    frame = pd.DataFrame(values, columns=["a", "b"])
    expected = contents(centerloss.convert((values, labels), tmp_path / "0")["all"])
    for data, options in (
        ((frame, pd.Series(labels)), {}),
        ((values.tolist(), labels), {}),
        (frame.assign(target=labels), {}),
        (frame.assign(kind=labels), {"label_column": "kind"}),
    ):
        found = centerloss.convert(data, tmp_path / "1", overwrite=True, **options)
        assert contents(found["all"]) == expected
    divided = frame.assign(label=labels, split=["train"] * 4 + ["test"] * 2)
    parts = centerloss.convert(divided, tmp_path / "2")
    assert {name: len(part) for name, part in parts.items()} == {"train": 4, "test": 2}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "kind": [0, 1]}), "--label-column"),
        (pd.DataFrame({"a": ["x", "y"], "label": [0, 1]}), "'a' holds no numbers"),
        (pd.DataFrame({"a": [1, 2], "label": [0, None]}), "line 2: the label"),
        ((np.eye(2), ["a", None]), "#1: the label None"),
        (([[1, 2], [3]], [0, 1]), "no array"),
        (np.eye(2), "not ndarray"),
    ],
)
def test_unclear_data_names_the_cause(tmp_path, data, message):
    with pytest.raises(Error, match=message):
        centerloss.convert(data, tmp_path / "out")


def test_what_is_converted_is_not_converted_again(data, tmp_path):
    parts = as_datasets(data, tmp_path / "out")
    assert as_datasets(parts, tmp_path / "out") == parts
    assert as_datasets(parts["test"], tmp_path / "out") == {"all": parts["test"]}
    assert not (tmp_path / "out").exists()


def test_row_numbers_cannot_be_trained_on(tmp_path, caplog):
    data = centerloss.convert((np.eye(5), range(5)), tmp_path / "out")["all"]
    assert "only one image" in caplog.text
    with pytest.raises(Error, match="only one image"):
        data.check_trainable()


def labels_of(path):
    source = Dataset.open(path).source()
    return {source.origin(row)[-11:]: source.title(row) for row in range(len(source))}


@pytest.mark.parametrize("converted", [False, True])
def test_relabel_changes_and_drops_the_listed_images(tmp_path, converted):
    source = write_folders(tmp_path / "in", range(3), range(2))
    (source / "c1").rename(source / "007")
    (source / "c2").rename(source / "=x")
    files = sorted(source.glob("*/*"), key=lambda file: file.name)
    rows = zip(files, ["7", "=x", "", "007", "C0"], strict=False)
    write_csv(edits := tmp_path / "suspects.csv", ["image", "label"], rows)
    edits.write_text("Checked\n" + edits.read_text().replace(",", ";"))
    if converted:
        source = centerloss.convert(source, tmp_path / "first")["all"].path
    run_cli("convert", source, tmp_path / "out", "--relabel", edits)
    expected = ["007", "=x", None, "007", "c0", "=x"]
    assert [labels_of(tmp_path / "out").get(file.name) for file in files] == expected
    assert sum(Dataset.open(tmp_path / "out").skipped.values()) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\nabsent.png,c0", "line 2: the source has no image"),
        ("image,label\na.png,c10\na.png,c11", "lines 2 and 3"),
        ("a.png,c0", "header row"),
    ],
)
def test_a_bad_relabelling_changes_nothing(photos, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(Error, match=message):
        centerloss.convert(photos / "new", tmp_path / "out", relabel=tmp_path / "a.csv")
    assert not (tmp_path / "out").exists()
