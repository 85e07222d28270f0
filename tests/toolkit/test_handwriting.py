import io
import lzma
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps
from samples import TINY, contents, gnt_record, run_cli

import centerloss
from centerloss import Error
from centerloss.data.opening import open_data
from centerloss.data.readers import gnt
from centerloss.plots.figure import fonts_for
from centerloss.plots.scores import draw_confusions

FUZZ = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PIXELS = np.arange(12).reshape(3, 4)
RECORDS = [gnt_record(c, PIXELS + i) for i, c in enumerate("啊/丂座")]


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_a_record_written_out_by_hand():
    record = bytes.fromhex("10000000 b0a1 0300 0200 010203040506")
    ((character, record),) = gnt.read_records(io.BytesIO(record), "x")
    assert character == "啊"
    assert record.values.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_level_1_is_the_3755_characters():
    level1 = gnt.gb2312_level1()
    assert len(level1) == 3755
    assert {"啊", "座"} <= level1 and not {"亍", "丂"} & level1


def test_files_folders_and_zips_give_the_same_data(tmp_path):
    first, second = b"".join(RECORDS[:2]), b"".join(RECORDS[2:])
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose/001-f.GNT").write_bytes(first)
    (tmp_path / "loose/002-f.gnt.xz").write_bytes(lzma.compress(second))
    members = {"c/001.gnt": first, "c/002.gnt": second, "__MACOSX/c/._001.gnt": b"x"}
    (tmp_path / "all.zip").write_bytes(zipped(members))
    sources = [
        tmp_path / "loose",
        sorted((tmp_path / "loose").iterdir()),
        tmp_path / "all.zip",
    ]
    results = [
        centerloss.convert(source, tmp_path / f"out{i}")["all"]
        for i, source in enumerate(sources)
    ]
    assert results[0].format.shape == (1, 120, 120)
    assert set(results[0].classes) == set("啊/丂座")
    assert contents(results[0]) == contents(results[1]) == contents(results[2])


def test_level_1_empty_records_and_the_test_sets_class_list(tmp_path):
    empty = gnt_record("啊", np.zeros((0, 0)))
    (tmp_path / "a.gnt").write_bytes(b"".join([empty, *RECORDS, empty]))
    (tmp_path / "b.gnt").write_bytes(b"".join(RECORDS[1:]))
    train = centerloss.convert(tmp_path / "a.gnt", tmp_path / "a", level1=True)["all"]
    assert train.classes == ["啊", "座"]
    assert train.skipped == {"empty records": 2, "samples outside GB2312 level 1": 2}
    test = centerloss.convert(tmp_path / "b.gnt", tmp_path / "b", like=train)["all"]
    assert (test.classes, test.counts) == (["啊", "座", "/", "丂"], [0, 1, 1, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gnt", RECORDS[0] + RECORDS[1][:-1], "a.gnt, offset 22: .*cut off"),
        ("a.gnt", RECORDS[0] + RECORDS[1][:4], "a.gnt, offset 22: .*cut off"),
        ("a.gnt", RECORDS[0] + b"\x17" + RECORDS[1][1:], "offset 22: .*23 bytes"),
        ("a.gnt", RECORDS[0].replace(b"\xb0\xa1", b"\xff\xff"), "ff ff is not"),
        ("a.gnt", b"", "offset 0: .*cut off"),
        ("a.zip", zipped({"w/1.gnt": RECORDS[0][:-1]}), "a.zip/w/1.gnt, offset 0"),
        ("a.zip", zipped({"1.gnt": RECORDS[0]})[:-9], "a.zip is cut off"),
        ("a.zip", zipped({"HWDB1.1trn_gnt.alz": b"ALZ"}), "unalz"),
        ("a.zip", zipped({"1001.mpf": b"x"}), "features"),
        ("a.alz", b"ALZ", "unalz"),
        ("a.mpf", b"x", "features"),
    ],
    ids=range(11),
)
def test_a_bad_download_is_told_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        centerloss.convert(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def damaged(content):
    edits = st.lists(
        st.tuples(
            st.integers(0, len(content)), st.binary(max_size=3), st.integers(0, 3)
        ),
        max_size=3,
    )

    def apply(changes):
        result = content
        for position, new, removed in changes:
            result = result[:position] + new + result[position + removed :]
        return result

    return edits.map(apply)


@FUZZ
@given(damaged(b"".join(RECORDS)) | st.binary(max_size=40))
def test_fuzzed_streams_give_their_exact_samples_or_an_error(content):
    try:
        samples = list(gnt.read_records(io.BytesIO(content), "f.gnt"))
    except Error as error:
        assert str(error).startswith("f.gnt, offset ")
    else:
        if all(character for character, _ in samples):
            assert b"".join(gnt_record(c, r.values) for c, r in samples) == content


@FUZZ
@given(content=damaged(zipped({"1.gnt": b"".join(RECORDS)})))
def test_fuzzed_zips_give_the_samples_or_an_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.zip"
    path.write_bytes(content)
    try:
        source = open_data(path).pick()
    except Error as error:
        assert "fuzzed.zip" in str(error)
    else:
        assert [source.title(row) for row in range(len(source))] == list("啊/丂座")


@pytest.fixture(scope="module")
def font():
    families = fonts_for(["啊"])
    if len(families) < 2:
        pytest.skip("no installed font has Chinese characters")
    return ImageFont.truetype(font_manager.findfont(families[1]), 60)


def glyph(font, character, angle=0):
    """The strokes as a mask, cropped."""
    mask = Image.new("L", (100, 100))
    ImageDraw.Draw(mask).text((20, 15), character, 255, font)
    mask = mask.rotate(angle, Image.Resampling.BILINEAR)
    return mask.crop(mask.getbbox())


def photograph(mask, paper, ink, table=None):
    """Off centre on a large, unevenly lit, grainy sheet with a speck on it."""
    sheet = Image.new("RGB", (900, 700), paper)
    mask = mask.resize((mask.width * 4, mask.height * 4), Image.Resampling.BILINEAR)
    sheet.paste(ink, (520, 130), mask)
    ImageDraw.Draw(sheet).ellipse((60, 600, 68, 608), ink)
    if table:
        edge = [(0, 0), (300, 0), (320, 540), (900, 500), (900, 700), (0, 700)]
        ImageDraw.Draw(sheet).polygon(edge, table)
    light = np.linspace(1, 0.55, 900)[None, :, None]
    grain = np.random.default_rng(0).normal(0, 3, (700, 900, 1))
    return Image.fromarray(
        (np.asarray(sheet) * light + grain).clip(0, 255).astype("u1")
    )


def test_predict_prints_the_character_in_a_photo(font, tmp_path):
    characters = "啊心三小国文"
    (tmp_path / "a.gnt").write_bytes(
        b"".join(
            gnt_record(c, 255 - np.asarray(glyph(font, c, angle)) * 0.7)
            for c in characters
            for angle in range(-10, 11)
        )
    )
    centerloss.convert(tmp_path / "a.gnt", tmp_path / "data", size=32)
    model = centerloss.train(tmp_path / "data", tmp_path / "run", **TINY)
    files = []
    for character in characters:
        mask = glyph(font, character, 3.5)
        for picture in (
            photograph(mask, (225, 215, 190), (30, 40, 130)),
            photograph(mask, (30, 60, 40), (240, 240, 240)),
            photograph(mask, (225, 215, 190), (170, 170, 160)),
            photograph(mask, (225, 215, 190), (0, 0, 0), table=(60, 40, 20)),
            ImageOps.invert(mask),
        ):
            files.append(tmp_path / f"{len(files)}.jpg")
            picture.save(files[-1])
    lines = run_cli("predict", model.run.path, *files).stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == [
        c for c in characters for _ in range(5)
    ]
    with pytest.raises(Error, match="no strokes"):
        model.predict(Image.new("L", (50, 50), 200))


def test_pictures_draw_each_character_and_not_one_box(font, tmp_path):
    def drawn(name):
        pair = {"true": name, "predicted": "$_$", "count": 1}
        draw_confusions(tmp_path / "a.png", [pair])
        with Image.open(tmp_path / "a.png") as picture:
            return picture.tobytes()

    assert drawn("啊") == drawn("啊") != drawn("座")
