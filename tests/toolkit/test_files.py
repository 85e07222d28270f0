"""A command deletes or replaces only what it wrote, once the replacement is whole."""

import csv
import json
from pathlib import Path

import pytest

from centerloss import Error, files
from centerloss.files import Kind, OutputFolder, check_output, replacing, write_json

KIND = Kind("thing", "thing.json", ("size",), ("a.bin", "parts/*.bin"))


def make(out, content, overwrite=True, inputs=(), meanwhile=lambda: None):
    with replacing(out, KIND, overwrite, inputs) as stage:
        write_json(stage / "thing.json", {"size": len(content)})
        put(stage, content)
        meanwhile()


def put(folder, content):
    for name, text in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def seen(folder):
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in (files.MANIFEST, "thing.json")
    }


@pytest.fixture
def out(tmp_path):
    make(tmp_path / "out", {"a.bin": "old", "parts/1.bin": "old", "gone/x": "old"})
    return tmp_path / "out"


def test_overwrite_keeps_what_others_saved(out):
    theirs = {"notes.txt": "mine", ".git/HEAD": "mine", "parts/2.bin": "mine"}
    put(out, theirs)
    make(out, {"a.bin": "new", "b.bin": "new"})
    assert seen(out) == theirs | {"a.bin": "new", "b.bin": "new"}
    assert not (out / "gone").exists()


@pytest.mark.parametrize("marker", ['{"name": "mine"}', '{"version": 1}', "[1]", ""])
def test_foreign_marker_is_not_ours(tmp_path, marker):
    put(tmp_path, {"thing.json": marker, "a.bin": "mine"})
    with pytest.raises(Error, match="did not write"):
        make(tmp_path, {"a.bin": "new"})
    assert seen(tmp_path) == {"a.bin": "mine"}


def test_another_commands_folder_is_not_ours(out):
    with pytest.raises(Error, match="did not write"):
        check_output(out, Kind("other", "thing.json"), True)


def test_version_1_folder_is_known_by_its_names(tmp_path):
    put(tmp_path, {"a.bin": "old", "parts/1.bin": "old", "parts/notes": "mine"})
    write_json(tmp_path / "thing.json", {"size": 2})
    make(tmp_path, {"a.bin": "new"})
    assert seen(tmp_path) == {"a.bin": "new", "parts/notes": "mine"}


def test_failure_keeps_the_old(out):
    before = seen(out)
    with pytest.raises(ZeroDivisionError):
        make(out, {"a.bin": "new"}, meanwhile=lambda: 1 / 0)
    assert seen(out) == before


@pytest.mark.parametrize("theirs", ["b/c.bin", "b"])
def test_file_in_the_way_loses_neither(out, theirs):
    before = seen(out) | {theirs: "mine"}
    with pytest.raises(Error, match="in the way"):
        make(out, {"b/c.bin": "new"}, meanwhile=lambda: put(out, {theirs: "mine"}))
    (kept,) = out.glob("new-*")
    assert seen(out) == before | {f"{kept.name}/b/c.bin": "new"}


def test_file_saved_during_the_job_stays(tmp_path):
    out = tmp_path / "out"
    make(out, {"a.bin": "new"}, False, meanwhile=lambda: put(out, {"notes": "mine"}))
    assert seen(out) == {"a.bin": "new", "notes": "mine"}


def test_inputs_under_the_output(out):
    put(out, {"photos/1.png": "mine"})
    with pytest.raises(Error, match="would delete the input"):
        make(out, {}, inputs=[out / "parts"])
    make(out, {}, inputs=[out / "photos", out.parent])
    assert seen(out) == {"photos/1.png": "mine"}


@pytest.mark.parametrize("renames", range(7))
def test_kill_during_the_exchange(out, monkeypatch, renames):
    old, new = seen(out), {"a.bin": "new", "parts/1.bin": "new"}
    left, replace = iter(range(renames)), files._replace

    def dying(source, target):
        if files._STAGE not in str(target) and next(left, None) is None:
            raise SystemExit
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(files, "_replace", dying)
        try:
            make(out, new)
        except SystemExit:
            if (out / "thing.json").exists():  # Then it must not be a mixture.
                size = json.loads((out / "thing.json").read_text())["size"]
                whole = old if size == len(old) else new
                assert whole.items() <= seen(out).items()
    check_output(out, KIND, True)
    assert seen(out) == new


def test_one_writer_at_a_time_whether_it_stages_or_grows(out):
    folder = OutputFolder(out, KIND)
    for writing in folder.stage(True), folder.grow(False):
        with writing, pytest.raises(Error, match="another process"):
            make(out, {"a.bin": "second"})
    make(out, {"a.bin": "third"})
    assert seen(out) == {"a.bin": "third"}


def test_a_replacement_outlives_a_failure_and_then_moves_in(out):
    old = seen(out)
    with pytest.raises(KeyboardInterrupt), OutputFolder(out, KIND).grow(True) as new:
        with new.stage(True) as stage:
            put(stage, {"thing.json": "", "a.bin": "new"})
        raise KeyboardInterrupt
    assert seen(out) == old | {"replacement/a.bin": "new"}
    with OutputFolder(out, KIND).grow(True) as new:
        new.claim("log")
        put(new.path, {"log": "new"})
    assert seen(out) == {"a.bin": "new", "log": "new"}


def test_recorded_and_nested(out):
    make(out / "inner", {"a.bin": "old"})
    put(out, {"log": "old", "mine": "mine", "inner/mine": "mine"})
    OutputFolder(out, KIND).record(out / "log", out / "inner")
    OutputFolder(out, KIND).remove(out / "log", out / "mine")
    assert {"log", "mine"} & seen(out).keys() == {"mine"}
    make(out, {})
    assert seen(out) == {"mine": "mine", "inner/mine": "mine"}


def test_manifest_names_nothing_outside(out):
    put(out.parent, {"thesis": "mine"})
    names = ["thing.json", "../thesis", str(out.parent / "thesis")]
    write_json(out / files.MANIFEST, {"kind": "thing", "files": names})
    make(out, {})
    assert (out.parent / "thesis").exists()


def test_working_directory_as_output(out, monkeypatch):
    monkeypatch.chdir(out)
    make(Path(), {"a.bin": "new"})
    assert seen(out) == {"a.bin": "new"}


def test_csv_cells_stay_text(tmp_path):
    files.write_csv(tmp_path / "t.csv", ["name", "x"], [["=1+1", -2], ["a,\n啊", 0.5]])
    with open(tmp_path / "t.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["name", "x"], ["'=1+1", "-2"], ["a,\n啊", "0.5"]]
