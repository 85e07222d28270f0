import os
import pickle

import numpy as np
import pytest
from samples import encoded, write_dots

from centerloss import Error
from centerloss.data.batches import read_pixels
from centerloss.data.images import ImageFormat
from centerloss.data.opening import open_data, open_images
from centerloss.data.pairs import read_pairs

DOT = ImageFormat(1, 1, 1)


def levels(source):
    return read_pixels(source, range(len(source)), DOT).ravel()


@pytest.fixture
def listing(tmp_path):
    write_dots(tmp_path, ["a 1.png", "b.png", "sub/c,d.png"])

    def write(text, name="list.txt"):
        (tmp_path / name).write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "a 1.png 1\nb.png 70\nsub/c,d.png 7\n",
        "\ufeffa 1.png\t1\r\n\r\nb.png\t070\r\nsub\\c,d.png\t7",
        "a 1.png 1\rb.png 70\rsub/c,d.png 7\r",
        'My list\npath,label\n"a 1.png",1,,\n,,\nb.png,7.0E+01\n"/sub/c,d.png",7\n',
        "# images\na 1.png ; 1\n# b.png;2\nb.png;70\n  sub/c,d.png   7  \n",
        "1;a 1.png\n70;b.png\n7;sub/c,d.png\n",
        'Dog breeds\n"a 1.png" 1\nb.png 70\nsub/c,d.png 7\n',
        '# label,file\n1,a 1.png\n# 5,b.png\n70,b.png\n7,"sub/c,d.png"\n',
        "1 a 1.png\n70 b.png\n7 sub/c,d.png\n",
        ',Class ID,Age,File\n0,1,30,a 1.png\n1,70,,b.png\n2,7,41,"sub/c,d.png"\n',
        "\tfile\tclass\n0\ta 1.png\t1\n1\tb.png\t70\n2\tsub/c,d.png\t7\n",
    ],
)
def test_a_list_gives_the_same_however_it_is_typed(listing, text):
    source = open_data(listing(text)).pick()
    assert source.classes == ["1", "7", "70"]
    assert (levels(source).tolist(), source.labels.tolist()) == ([0, 1, 2], [0, 2, 1])


def test_text_labels_cameras_and_parts(listing):
    text = (
        "split,camera,person,image\n"
        'Train,c2,"Lee, Ann",a 1.png\ntrain,c1,007,b.png\ntest,c3,007,"sub/c,d.png"\n'
    )
    train, test = open_data(listing(text, "list.csv")).values()
    assert [train.classes[label] for label in train.labels] == ["Lee, Ann", "007"]
    assert (train.cameras.tolist(), test.cameras.tolist()) == ([2, 1], [3])
    assert (test.classes, levels(test).tolist()) == (["007"], [2])


@pytest.mark.parametrize(
    ("text", "column", "classes"),
    [
        ("image,identity,category\nb.png,a,x\nb.png,b,x", "Identity", ["a", "b"]),
        ("image,camera\nb.png,1\nb.png,2", "camera", ["1", "2"]),
        ("0 b.png 12 40\n1 b.png 13 40", 3, ["12", "13"]),
        ("image,class_id,class_name\nb.png,0,ox\nb.png,1,cat", None, ["ox", "cat"]),
        ("id,image,category,label\n0,b.png,x,a\n1,b.png,x,b", None, ["a", "b"]),
        ("label,image\n#,b.png\n$,b.png\n#,b.png", None, ["#", "$", "#"]),
    ],
)
def test_the_class_is_the_column_that_is_named(listing, text, column, classes):
    source = open_data(listing(text), label_column=column).pick()
    assert [source.classes[label] for label in source.labels] == classes


def test_accents_and_spaces_of_either_form_match(listing, tmp_path):
    write_dots(tmp_path, ["Jos\xe9.png"])
    text = "Jose\u0301.png,Jose\u0301\xa0A\nJos\xe9.png,Jos\xe9 A\n"
    assert open_data(listing(text)).pick().classes == ["Jos\xe9 A"]


def test_mxnets_lists_have_the_label_in_the_middle(listing):
    path = listing("0\t5.000000\tb.png\n1\t3.000000\ta 1.png\n", "train.lst")
    source = open_data(path).pick()
    assert [source.classes[label] for label in source.labels] == ["5", "3"]


@pytest.mark.parametrize(
    "text", ["b.png\na 1.png\n", "file\nb.png\na 1.png", "b.png,1,2\na 1.png,3,4\n"]
)
def test_a_model_needs_no_labels(listing, tmp_path, text):
    (tmp_path / "lists").mkdir()
    source = open_images(listing(text, "lists/a.txt"), DOT, root=tmp_path)
    assert levels(source).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b.png 0\nmissing.png 1\n", "line 2"),
        ("missing.png 1\nb.png 0\n", "line 1"),
        ("b.png\n", "line 1: the image has no class"),
        ("b.png 0 12 40\n", "line 1: several columns"),
        ("id,file,breed\n1,b.png,pug\n", "--label-column with one of: id, breed"),
        ("image,camera\nb.png,1\n", "no class"),
        ("image age\nb.png 31\n", "no column is called the class"),
        ("image,identity,category_name\nb.png,a,x\nb.png,b,x", "several columns"),
        ("image,id,category\nb.png,1,x\nb.png,1,x\nb.png,2,x", "several columns"),
        (
            "image,label,split\nb.png,1,\nb.png,1,train\nb.png,1,test",
            "line 2: the part",
        ),
        ("image,label,camera\nb.png,1,\nb.png,1,2", "line 2: the camera"),
        ("a,b.png\n#b,b.png\n", "line 2: '#b' could be"),
        ("b.png 0\nb.png NaN\n", "line 2"),
        ("b.png,x\nb.png,\n", "line 2"),
        ("b.png,x\nb.png,Lee, Ann\n", "line 2"),
        ("b.png 0.5\n", "line 1"),
        ("b.png,1.23457E+11\n", "line 1"),
        ("b.png,Ann\nb.png,ann\n", "line 2: .* only in case"),
        ("b.png b.png 1\n", "--pairs"),
        ("file,label,split\nb.png,1,train\nb.png,1,other\n", "line 3"),
        ("b.png 0\n".encode("utf-16"), "not UTF-8"),
        ("", "no lines"),
    ],
)
def test_a_bad_list_names_the_cause(listing, text, message):
    with pytest.raises(Error, match=message):
        open_data(listing(text)).pick()


# Ten folds, each of a same and a different pair, and the grey levels of their images.
PAIRS = [pair for p in range(10) for pair in ((p, 1, p, 2), (p, 1, p + 1, 2))]
LEVELS = [[2 * p + i - 1, 2 * q + j - 1] for p, i, q, j in PAIRS]


def file(person, index):
    return f"p{person}/p{person}_{index:04}.png"


def lfw(p, i, q, j):
    return f"p{p}\t{i}\t{j}" if p == q else f"p{p}\t{i}\tp{q}\t{j}"


LAYOUTS = {
    "lfw": ("10\t1", lfw),
    "lfw saved by a spreadsheet": (
        "Pairs of 2024\n10;1;;\nname;first;second;",
        lambda *pair: lfw(*pair).replace("\t", ";") + ";",
    ),
    "1 and 0": ("", lambda p, i, q, j: f"{file(p, i)} {file(q, j)} {int(p == q)}"),
    "1 and -1": (
        "",
        lambda p, i, q, j: f"{file(p, i)} {file(q, j)} {2 * (p == q) - 1}",
    ),
    "two lines": (
        "",
        lambda p, i, q, j: (
            f"{file(p, i)} {(p + 1) * (p == q)}\n{file(q, j)} {(p + 1) * (p == q)}"
        ),
    ),
    "csv": (
        "Is Same,fold,left,right,score",
        lambda p, i, q, j: f"{p == q},{p},{file(p, i)},{file(q, j)},0.5",
    ),
}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    names = [file(person, index) for person in range(11) for index in (1, 2)]
    return write_dots(tmp_path_factory.mktemp("people"), names)


def check(pairs):
    assert levels(pairs.source)[pairs.rows].tolist() == LEVELS
    assert pairs.same.tolist() == [True, False] * 10
    assert pairs.folds.tolist() == [row // 2 for row in range(20)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pairs(people, tmp_path, layout):
    header, line = LAYOUTS[layout]
    (tmp_path / "pairs.txt").write_text("\n".join([header, *(line(*p) for p in PAIRS)]))
    pairs = read_pairs(tmp_path / "pairs.txt", people)
    check(pairs)
    assert pairs.source.classes == [f"p{person}" for person in range(11)]


def test_lfws_pairs_are_found_in_a_flat_folder(tmp_path):
    names = [file(p, i).partition("/")[2] for p in range(11) for i in (1, 2)]
    (tmp_path / "pairs.txt").write_text("\n".join(lfw(*pair) for pair in PAIRS))
    pairs = read_pairs(tmp_path / "pairs.txt", write_dots(tmp_path / "flat", names))
    assert levels(pairs.source)[pairs.rows].tolist() == LEVELS
    assert pairs.source.classes == [f"p{person}" for person in range(11)]


@pytest.mark.parametrize(("wrong", "people"), [(1, 11), (10, 0)])
def test_people_are_known_if_folders_bear_out_the_marks(tmp_path, wrong, people):
    write_dots(tmp_path, [file(p, i) for p in range(11) for i in (1, 2)])
    lines = [
        f"{file(p, i)} {file(q, j)} {int((p == q) != (row < wrong))}"
        for row, (p, i, q, j) in enumerate(PAIRS * 2)
    ]
    (tmp_path / "pairs.txt").write_text("\n".join(lines))
    assert len(read_pairs(tmp_path / "pairs.txt").source.classes) == people


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10 1\np0 1 2\np0 1 p1 2", "promises 20"),
        ("p0 1 2\np0 1 p1 9", "line 2: .* 0 images"),
        ("p0 1 2\np0 1", "line 2: .* neither"),
        ("p0 1 x\np0 1 2\np0 1 p1 2", "line 1: .* neither"),
        ("p0 1 2\np1 1 2", "needs both"),
        ("", "needs both"),
        ("A B 1\nA B 0\nA B -1", "line 3: both 0 and -1"),
        ("A B 1\nA B 2", "line 2: '2' is neither"),
        ("A B", "line 1: a pair is two images and"),
        ("A 1\nB 1\nA 0", "line 3: the next line"),
        ("A 1\nB 0\nA 0\nB 0", "line 1: the next line"),
    ],
)
def test_bad_pairs_name_the_cause(people, tmp_path, text, message):
    text = text.replace("A", file(0, 1)).replace("B", file(1, 1))
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(Error, match=message):
        read_pairs(tmp_path / "pairs.txt", people)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", ["plain", "numpy items", "numpy flags"])
def test_insightfaces_packed_pairs(tmp_path, protocol, form):
    images = [encoded(np.full((2, 2), level, np.uint8)) for level in np.ravel(LEVELS)]
    flags = [True, False] * 10
    if form == "numpy items":
        images = [np.frombuffer(image, np.uint8).copy() for image in images]
        flags = list(np.array(flags))
    elif form == "numpy flags":
        flags = np.array(flags, np.int64)
    (tmp_path / "lfw.bin").write_bytes(pickle.dumps((images, flags), protocol))
    check(read_pairs(tmp_path / "lfw.bin"))


def test_python_2s_pickle_is_read(tmp_path):
    image = encoded(np.full((2, 2), 200, np.uint8))
    text = b"T" + len(image).to_bytes(4, "little") + image
    (tmp_path / "a.bin").write_bytes(b"\x80\2](" + text * 4 + b"e](\x88\x89e\x86.")
    pairs = read_pairs(tmp_path / "a.bin")
    assert (pairs.same.tolist(), set(levels(pairs.source))) == ([True, False], {200})


def test_a_pickles_code_is_never_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.bin").write_bytes(pickle.dumps(([Call()], [])))
    with pytest.raises(Error, match="asks to run"):
        read_pairs(tmp_path / "a.bin")
    assert not (tmp_path / "ran").exists()
