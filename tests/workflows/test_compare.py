import gzip
import hashlib
import json
import statistics
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from workflow_samples import TINY, flags, run_cli, write_folders

import centerloss
from centerloss import Error
from centerloss.data import mnist


def test_on_real_digits_center_loss_tightens_the_classes(tmp_path):
    printed = run_cli("compare", "--steps", 400, cwd=tmp_path).stdout
    out = tmp_path / "comparison"
    plain, joint = (
        r["trained"] for r in json.loads((out / "metrics.json").read_text())["runs"]
    )
    assert plain["images"] == 1000
    assert min(plain["softmax"]["top1"], joint["softmax"]["top1"]) > 0.6
    assert joint["scatter"] < 0.8 * plain["scatter"]
    assert f"{joint['scatter']:.4f}" in printed
    assert (out / "features.png").stat().st_size > 20_000


def test_a_sweep_reports_mean_and_spread_and_reuses_its_runs(photos, tmp_path):
    out, settings = tmp_path / "out", TINY | {"steps": 20}
    options = {"test": photos / "new", "lambdas": [0, 0.1], **settings}
    centerloss.compare(out, photos / "known", **options)
    model = out / "lambda-0.1-seed-0/model.caffemodel"
    written = model.stat().st_mtime_ns
    result = centerloss.compare(out, photos / "known", seeds=[0, 1], **options)
    assert model.stat().st_mtime_ns == written
    values = [r["new"]["scatter"] for r in result["runs"] if r["lambda"] == 0.1]
    assert len(set(values)) == 2
    assert result["summary"][1]["figures"]["scatter"] == {
        "mean": statistics.mean(values),
        "std": statistics.stdev(values),
    }
    assert (out / "roc.png").exists()
    with pytest.raises(Error, match="other settings"):
        centerloss.compare(out, photos / "known", alpha=0.1, **options)


def test_output_inside_the_data_is_not_taken_for_data(tmp_path):
    write_folders(tmp_path, range(3), range(5))
    for _ in range(2):
        centerloss.compare(
            tmp_path / "out", tmp_path, lambdas=[0], **TINY | {"steps": 2}
        )
    assert len(centerloss.convert(tmp_path, tmp_path / "data")["all"].classes) == 3


def test_changed_data_is_not_answered_with_old_runs(tmp_path):
    source = write_folders(tmp_path / "in", range(3), range(5))
    arguments = ["compare", "--data", source, "--out", tmp_path / "out", "--lambdas", 0]
    run_cli(*arguments, *flags(TINY | {"steps": 2}))
    write_folders(source, [1], [9])
    result = run_cli(*arguments, *flags(TINY | {"steps": 2}), status=1)
    assert "other data" in result.stderr


def test_a_decimal_comma_is_not_two_lambdas(tmp_path):
    result = run_cli("compare", "--lambdas", "0,01", cwd=tmp_path, status=2)
    assert "not a list of numbers" in result.stderr


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server with four stand-in files, and their checksums in force."""
    served = tmp_path / "served"
    served.mkdir()
    for name in list(mnist.SHA256):
        (served / f"{name}.gz").write_bytes(gzip.compress(name.encode() * 99))
        monkeypatch.setitem(
            mnist.SHA256, name, hashlib.sha256(name.encode() * 99).hexdigest()
        )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield served, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_download_keeps_what_it_has(mirror, tmp_path):
    served, url = mirror
    out = centerloss.download_mnist(tmp_path / "mnist", url)
    assert {p.name: p.read_bytes() for p in out.iterdir()} == {
        name: name.encode() * 99 for name in mnist.SHA256
    }
    for file in served.iterdir():
        file.unlink()
    centerloss.download_mnist(out, url)
    next(out.iterdir()).write_text("mine")
    with pytest.raises(Error, match="move it away"):
        centerloss.download_mnist(out, url)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(gzip.compress(b"other")), "wrong checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-5]), "cannot fetch"),
        (lambda file: file.unlink(), "404"),
    ],
)
def test_a_bad_download_is_not_kept(mirror, tmp_path, spoil, message):
    served, url = mirror
    spoil(served / f"{next(iter(mnist.SHA256))}.gz")
    with pytest.raises(Error, match=message):
        centerloss.download_mnist(tmp_path / "mnist", url)
    assert not list((tmp_path / "mnist").iterdir())
