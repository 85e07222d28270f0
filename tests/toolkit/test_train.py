import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from samples import (
    COMMAND,
    TINY,
    flags,
    pattern,
    run_caffe,
    run_cli,
    wait_for,
    weights,
    write_folders,
)

import caffe
import centerloss
from caffe import layers as L
from centerloss import Dataset, Error, Model
from centerloss.data.images import ImageFormat
from centerloss.files import read_json
from centerloss.nets import builder, loading
from centerloss.nets.weights import read_weights
from centerloss.run import Run, Table
from centerloss.training.watching import History


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def with_dropout(net, images):
    net.hidden = L.InnerProduct(images, num_output=9, weight_filler={"type": "xavier"})
    net.bent = L.TanH(net.hidden, in_place=True)
    net.dropped = L.Dropout(net.bent, in_place=True, dropout_ratio=0.1)
    return net.dropped


@contextmanager
def stopped_at(step):
    """Within this block, Ctrl-C comes as training passes that step."""
    add = History.add

    def interrupt(history, name, now, value):
        if now == step:
            raise KeyboardInterrupt
        add(history, name, now, value)

    with patch.object(History, "add", interrupt), pytest.raises(KeyboardInterrupt):
        yield


def history(run):
    return read_json(run / "history.json")


def test_a_run_learns_and_records_both_losses(trained, data):
    curves = history(trained)
    assert curves["softmax_loss"][-1][1] < curves["softmax_loss"][0][1] / 5
    assert curves["center_loss"][-1][0] == 60 and curves["center_loss"][-1][1] > 0
    assert curves["accuracy"][-1][1] > 0.9
    assert (trained / "curves.png").stat().st_size > 5000
    assert "Iteration 0" in (trained / "caffe.log").read_text()


EVERYTHING = {
    "loss": "cosface+center+contrastive",
    "neck": True,
    "smoothing": 0.1,
    "sampled_classes": 6,
    "augment": "affine,crop,erase,mirror,colour",
    "optimizer": "adam",
    "schedule": "cosine",
    "iter_size": 2,
    "steps": 20,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "triplet"},
        {"loss": "contrastive+center"},
        {"loss": "cosface:scale=8", "sampled_classes": 6, "per_class": 4},
        {"loss": "arcface:scale=8+center", "optimizer": "adam", "rate": 0.01},
        {"loss": "softmax+center+triplet", "neck": True, "smoothing": 0.1},
    ],
)
def test_each_loss_learns_and_predicts(data, photos, tmp_path, settings):
    model = centerloss.train(data, tmp_path / "run", **TINY | settings)
    found = model.predict(photos / "known/test")
    assert np.mean([f"/{best.name}/" in best.image for (best,) in found]) > 0.85
    curves = {f"{term.split(':')[0]}_loss" for term in settings["loss"].split("+")}
    assert set(history(tmp_path / "run")) == curves | {"center_loss", "accuracy"}


@pytest.mark.parametrize("settings", [{"steps": 20}, EVERYTHING])
def test_the_caffe_binary_trains_the_written_files_to_the_same_model(
    data, tmp_path, settings
):
    run = tmp_path / "run"
    ours = weights(centerloss.train(data, run, **TINY | settings))
    for file in run.glob("snapshots/*"):
        file.unlink()
    log = run_caffe("train", "-solver", run / "solver.prototxt").stderr
    assert "accuracy = " in log
    theirs = read_weights(run / "snapshots/model_iter_20.caffemodel")
    for name, blobs in ours.items():
        np.testing.assert_allclose(theirs[name][0], blobs[0], atol=1e-5, err_msg=name)


def test_resuming_is_exact_with_everything_that_is_random(data, tmp_path):
    settings = TINY | EVERYTHING | {"backbone": with_dropout}
    with stopped_at(7):
        centerloss.train(data, tmp_path / "run", **settings)
    resumed = centerloss.train(data, tmp_path / "run", resume=True)
    unbroken = centerloss.train(data, tmp_path / "unbroken", **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))


def test_the_seed_changes_the_order_of_the_data(trained, data, tmp_path):
    def first_loss(seed, **more):
        out = tmp_path / f"{seed}{len(more)}"
        more |= {"weights": trained, "steps": 1, "batch_size": 8}
        centerloss.train(data, out, seed=seed, **more)
        return history(out)["softmax_loss"][0][1]

    assert first_loss(1) != first_loss(2)
    assert first_loss(1, shuffle=False) == first_loss(2, shuffle=False)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resuming_gives_the_model_of_an_unbroken_run(data, tmp_path, stop):
    run, settings = tmp_path / "run", TINY | {"steps": 10**6, "drop_at": 1, "warmup": 5}
    command = [*COMMAND, "train", data, run, *flags(settings), "--snapshot-seconds=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: list(run.glob("snapshots/*.solverstate")), process)
            with pytest.raises(Error, match="another process"):
                centerloss.train(data, run, resume=True)
            process.send_signal(stop)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    if stop != signal.SIGKILL:
        assert process.returncode == 130 and "--resume" in errors
    stopped = Model(run)
    steps = max(stopped.run.solver_states()) + 15
    resumed = centerloss.train(data, run, resume=True, steps=steps)
    settings |= {"steps": steps, "drop_at": ()}
    unbroken = centerloss.train(data, tmp_path / "unbroken", **settings)
    np.testing.assert_equal(weights(resumed), weights(unbroken))
    recorded = [step for step, _ in history(run)["softmax_loss"]]
    assert recorded == sorted(set(recorded)) and recorded[-1] == steps
    assert len(list(run.glob("snapshots/*.solverstate"))) <= 2


def test_a_run_resumes_after_it_and_its_data_have_moved(data, tmp_path):
    shutil.copytree(data, tmp_path / "old/data")
    centerloss.train(tmp_path / "old/data", tmp_path / "old/run", **TINY)
    new = (tmp_path / "old").rename(tmp_path / '新 "place", #2')
    model = centerloss.train(new / "data", new / "run", resume=True, steps=70)
    assert model.run.trained_steps == 70
    test = (new / "data/test").rename(tmp_path / "elsewhere")
    centerloss.train(new / "data", new / "run", test=test, resume=True, steps=75)
    assert history(new / "run")["accuracy"][-1][0] == 75


def test_an_existing_run_is_protected(run_copy, data, photos, tmp_path):
    before = (run_copy / "model.caffemodel").read_bytes()
    other = centerloss.convert(photos / "new", tmp_path / "other")["all"]
    for source, options, message in (
        (data, {}, "--resume or --overwrite"),
        (data, {"resume": True, "alpha": 0.1}, "alpha 0.5, not 0.1"),
        (data, {"resume": True, "steps": 5}, "already at step 60"),
        (other, {"resume": True}, "other data"),
        (data, {"overwrite": True, "weights": "missing.caffemodel"}, "do not exist"),
    ):
        with pytest.raises(Error, match=message):
            centerloss.train(source, run_copy, **options)
    centerloss.train(data, run_copy, resume=True, **TINY)
    assert (run_copy / "model.caffemodel").read_bytes() == before


def test_resuming_is_refused_if_only_two_labels_changed(tmp_path):
    source, run = write_folders(tmp_path / "in", range(2), range(4)), tmp_path / "run"
    centerloss.convert(source, tmp_path / "data")
    centerloss.train(tmp_path / "data", run, **TINY | {"steps": 2})
    (source / "c0/c0_0000.png").rename(source / "c1/moved.png")
    (source / "c1/c1_0000.png").rename(source / "c0/moved.png")
    centerloss.convert(source, tmp_path / "data", overwrite=True)
    with pytest.raises(Error, match="other data"):
        centerloss.train(tmp_path / "data", run, resume=True, steps=4)


def test_overwriting_keeps_the_old_model_until_the_new_one_is_whole(run_copy, data):
    (run_copy / "notes.txt").write_text("mine")
    (run_copy / "snapshots/model_iter_900.solverstate").write_text("by caffe train")
    before, settings = files(run_copy), TINY | {"overwrite": True, "steps": 10}
    for more, message in ({"rate": 1e9}, "diverged"), ({"batch_size": 10**8}, "memory"):
        with pytest.raises(ValueError, match=message):
            centerloss.train(data, run_copy, **settings | more)
        assert files(run_copy) == before
    with stopped_at(4):
        centerloss.train(data, run_copy, **settings)
    assert before.items() <= files(run_copy).items()

    model = centerloss.train(data, run_copy, resume=True)
    assert model.run.trained_steps == 10 and list(model.run.solver_states()) == [4, 10]
    assert (run_copy / "notes.txt").read_text() == "mine"
    assert not (run_copy / "replacement").exists()
    assert "replacement" not in (run_copy / "solver.prototxt").read_text()


@pytest.mark.parametrize("renames", [0, 1, 6, 12])
@pytest.mark.parametrize("then", ["resume", "open"])
def test_a_kill_while_the_new_run_moves_in_never_hides_it(
    run_copy, data, monkeypatch, renames, then
):
    left, move = iter(range(renames)), centerloss.files._replace

    def dying(source, target):
        if (run_copy / ".centerloss-ready").exists() and next(left, None) is None:
            raise SystemExit
        move(source, target)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(centerloss.files, "_replace", dying)
        centerloss.train(data, run_copy, overwrite=True, **TINY | {"steps": 2})
    if then == "resume":
        centerloss.train(data, run_copy, resume=True)
    run = Model(run_copy).run
    assert (run.recipe.steps, run.trained_steps, *run.solver_states()) == (2, 2, 2)


def test_one_image_in_every_class_is_refused(tmp_path):
    centerloss.convert(write_folders(tmp_path / "in", range(4), [0]), tmp_path / "data")
    with pytest.raises(Error, match="only one image"):
        centerloss.train(tmp_path / "data", tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


def test_bfloat16_through_the_command_is_near_float32(data, trained, tmp_path):
    result = run_cli("train", data, tmp_path / "run", "--precision=bf16", *flags(TINY))
    assert "precision: BFLOAT16" in (tmp_path / "run/solver.prototxt").read_text()
    ours, exact = (history(run)["softmax_loss"] for run in (tmp_path / "run", trained))
    # Each rounding is by up to 2^-8, and the runs drift apart after a few steps.
    np.testing.assert_allclose(ours[:3], exact[:3], rtol=0.02)
    assert history(tmp_path / "run")["accuracy"][-1][1] > 0.9
    if "float32 is used" in result.stderr:
        pytest.skip("this device has no bfloat16 instructions")
    assert ours[0] != exact[0]


@pytest.mark.parametrize(
    ("start", "known"),
    [
        ("copy", True),
        ("copy/model.caffemodel", True),
        ("copy/snapshots/model_iter_60.caffemodel", True),
        ("copy/from-elsewhere.caffemodel", False),
        ("lost", False),
    ],
)
def test_the_record_of_images_follows_the_weights(
    run_copy, data, photos, tmp_path, start, known
):
    shutil.copy(run_copy / "model.caffemodel", run_copy / "from-elsewhere.caffemodel")
    (shutil.copytree(run_copy, tmp_path / "lost") / "seen.npz").unlink()
    new = centerloss.convert(photos / "new", tmp_path / "new")["all"]
    settings = TINY | {"steps": 1, "hold_out": 0}
    centerloss.train(new, tmp_path / "child", weights=tmp_path / start, **settings)
    run = centerloss.train(
        new, tmp_path / "grandchild", weights=tmp_path / "child", **settings
    ).run
    assert run.history_known is known and run.seen().holds(new.hashes).all()
    assert run.seen().holds(Dataset.open(data / "train").hashes).all() == known


def test_a_batch_that_cannot_fit_leaves_no_run(data, tmp_path):
    with pytest.raises(ValueError, match=r"GB"):
        centerloss.train(data, tmp_path / "run", **TINY | {"batch_size": 10**8})
    assert not list(tmp_path.iterdir())


def test_the_callers_log_is_left_as_it_was(data, tmp_path):
    script = f"""if True:
        import caffe, centerloss
        caffe.log_to_file({str(tmp_path / "mine.log")!r})
        centerloss.train({str(data)!r}, {str(tmp_path / "run")!r}, steps=1, width=2)
        caffe.log("after")"""
    subprocess.run([sys.executable, "-c", script], check=True)
    (line,) = (tmp_path / "mine.log").read_text().splitlines()
    assert line.endswith("after")


@pytest.mark.parametrize(
    ("by", "metric"), [("images", "accuracy"), ("classes", "rank-1")]
)
def test_the_best_model_is_chosen_on_val(data, tmp_path, by, metric):
    run = tmp_path / "run"
    options = TINY | {"hold_out": 0.3, "hold_out_by": by, "rate": 0.002, "steps": 20}
    with stopped_at(11):
        centerloss.train(data / "train", run, **options)
    model = centerloss.train(data / "train", run, resume=True)
    curve = history(run)[f"val_{metric}"]
    assert len(curve) == 10 and len({value for _, value in curve}) > 1
    step, value = max(curve, key=lambda point: point[::-1])
    assert (model.run.best["step"], model.run.best["value"]) == (step, value)
    best = Model(run, weights=run / "best.caffemodel")
    (found,) = centerloss.evaluate(best, run / "data/val").values()
    assert value == (found["rank1"] if by == "classes" else found["softmax"]["top1"])
    assert not model.run.seen().holds(Dataset.open(run / "data/val").hashes).any()


def test_a_callback_sees_each_check_and_can_stop_the_run(data, trained, tmp_path):
    calls = {}

    def callback(step, figures, model):
        calls[step] = figures, model
        return step == 21

    run = tmp_path / "run"
    model = centerloss.train(data, run, callback=callback, check_every=7, **TINY)
    assert list(calls) == [7, 14, 21] and model.run.trained_steps == 21
    assert calls[21][0] == {name: rows[-1][1] for name, rows in history(run).items()}
    early, _, last = (kept.embed(data / "test") for _, kept in calls.values())
    np.testing.assert_equal(last, model.embed(data / "test"))
    assert not np.allclose(early, last)
    resumed = centerloss.train(data, run, resume=True)
    np.testing.assert_equal(weights(resumed), weights(Model(trained)))


def test_patience_ends_a_run_and_resuming_leaves_it_ended(data, tmp_path):
    run, options = tmp_path / "run", TINY | {"steps": 1000, "check_every": 5}
    run_cli("train", data, run, "--val", data / "test", "--patience=3", *flags(options))
    steps, values = np.transpose(history(run)["val_accuracy"])
    assert steps[-1] == steps[values.argmax()] + 15 < 1000
    assert centerloss.train(data, run, resume=True).run.trained_steps == steps[-1]
    longer = centerloss.train(data, run, resume=True, patience=5)
    assert longer.run.trained_steps >= steps[-1] + 10
    with pytest.raises(Error, match="--val or --hold-out"):
        centerloss.train(data, tmp_path / "other", patience=3, **TINY)
    assert not (tmp_path / "other").exists()


def test_nothing_is_chosen_by_test_or_by_trained_images(
    trained, data, tmp_path, caplog
):
    assert Run.open(trained).best is None and not (trained / "best.caffemodel").exists()
    options = TINY | {"steps": 2, "val": data / "train"}
    assert centerloss.train(data, tmp_path / "run", **options).run.best is None
    assert "were trained on" in caplog.text


def test_tensorboard_gets_the_curves(data, tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    centerloss.train(data, tmp_path / "run", tensorboard=True, **TINY | {"steps": 5})
    (file,) = (tmp_path / "run/tensorboard").iterdir()
    content, found = file.read_bytes(), {}
    while content:  # Each record is a length, a checksum, an event and a checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = event_pb2.Event.FromString(content[12:end]), content[end + 4 :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append([event.step, value.simple_value])
    for name, rows in history(tmp_path / "run").items():
        np.testing.assert_allclose(found[name], rows, rtol=1e-6)


def test_vectors_get_the_mlp(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(200) % 5
    vectors = random.normal(50, 3, (5, 12))[labels] + random.normal(size=(200, 12))
    np.savez(tmp_path / "in.npz", x=vectors.astype("f4"), y=labels)
    data = tmp_path / "data"
    centerloss.convert(tmp_path / "in.npz", data, hold_out=0.2)
    model = centerloss.train(data, tmp_path / "run", steps=40, batch_size=16)
    assert model.run.recipe.backbone == "mlp"
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.95
    with pytest.raises(Error, match="--backbone mlp"):
        centerloss.train(data, tmp_path / "other", backbone="convnet")


def test_the_command_converts_a_folder_as_convert_would(photos, trained, tmp_path):
    run = tmp_path / "run"
    run_cli("train", photos / "known", run, *flags(TINY))
    np.testing.assert_equal(weights(Model(run)), weights(Model(trained)))
    moved = run.rename(tmp_path / "moved")
    centerloss.train(photos / "known", moved, resume=True, steps=62)
    assert history(moved)["accuracy"][-1][0] == 62
    for name in "train", "test":
        assert f"{moved}/converted/" in (moved / f"{name}.prototxt").read_text()
    with pytest.raises(Error, match="other data"):
        centerloss.train(photos / "new", moved, resume=True)
    assert not list(moved.glob(".centerloss-partial*"))


@pytest.mark.parametrize("kind", ["arrays", "tensors", "frame", "converted"])
def test_data_from_memory(tmp_path, kind):
    y = np.arange(60) % 5
    x = np.array([pattern(label, row) for row, label in enumerate(y)])
    data, val = (x[:40], y[:40]), (x[40:], y[40:])
    if kind == "tensors":
        data = tuple(map(pytest.importorskip("torch").from_numpy, data))
    elif kind == "frame":
        paths = [str(tmp_path / f"{row}.png") for row in range(40)]
        for path, image in zip(paths, x, strict=False):
            Image.fromarray(image).save(path)
        data = pytest.importorskip("pandas").DataFrame(
            {"image": paths, "label": y[:40]}
        )
    elif kind == "converted":
        data = centerloss.convert(data, tmp_path / "data")
    model = centerloss.train(data, tmp_path / "run", val=val, **TINY)
    assert [int(best.name) for (best,) in model.predict(x[40:])] == y[40:].tolist()
    assert model.run.best["metric"] == "accuracy"


def test_a_share_of_raw_data_is_held_out_with_one_copy(photos, tmp_path):
    source, run = photos / "known/train", tmp_path / "run"
    centerloss.train(source, run, hold_out=0.2, **TINY | {"steps": 2})
    centerloss.train(source, run, resume=True, steps=3)
    assert sorted(f.parent.name for f in run.rglob("data.mdb")) == ["train", "val"]


def numbered(folder, kinds, indices):
    """A converted set whose classes are numbered from 0."""
    write_folders(folder / "in", kinds, indices)
    for number, kind in enumerate(kinds):
        (folder / f"in/c{kind}").rename(folder / f"in/{number}")
    return centerloss.convert(folder / "in", folder / "data")["all"]


def test_whether_numbered_classes_are_the_same_is_never_guessed(tmp_path):
    first = numbered(tmp_path / "a", [0, 1, 2], range(4))
    second = numbered(tmp_path / "b", [0, 1, 2], range(4, 8))
    short, parent = TINY | {"steps": 2}, tmp_path / "parent"
    centers = centerloss.train(first, parent, **short).centers.vectors
    for data, options in (first, {"val": second}), (second, {"weights": parent}):
        with pytest.raises(Error, match=r"--same-classes .* --new-classes"):
            centerloss.train(data, tmp_path / "run", **options, **short)
        assert not (tmp_path / "run").exists()
    with pytest.raises(Error, match=r"--same-classes .* --new-classes"):
        centerloss.compare(tmp_path / "compared", first, test=second, **short)
    assert not list(tmp_path.glob("compared/*seed*"))

    for said, metric in ("same_classes", "accuracy"), ("new_classes", "rank-1"):
        run, options = tmp_path / said, short | {said: True}
        centerloss.train(first, run, val=second, **options)
        resumed = centerloss.train(first, run, resume=True, steps=3)
        assert resumed.run.best["metric"] == metric
        centerloss.train(second, run / "tuned", weights=parent, **options)
        start = read_weights(run / "tuned/initial.caffemodel")["center_loss"][0]
        assert np.array_equal(start, centers) == (said == "same_classes")
        result = centerloss.compare(
            run / "c", first, test=second, lambdas=[0], **options
        )
        assert metric in result["summary"][0]["figures"]


def test_divergence_gets_advice(data, tmp_path):
    with pytest.raises(Error, match=r"diverged at step \d+.*--rate"):
        centerloss.train(data, tmp_path / "run", **TINY, rate=1e6)
    assert not (tmp_path / "run/model.caffemodel").exists()


def test_a_run_that_learned_nothing_says_so(data, tmp_path, caplog):
    settings = TINY | {"steps": np.int64(300), "batch_size": 4, "rate": 1e-9}
    centerloss.train(data, tmp_path / "run", **settings)
    assert "learned little" in caplog.text


def test_fine_tuning_carries_shared_classes_over_by_name(trained, tmp_path):
    write_folders(tmp_path / "in", [3, 6, 30], range(12))
    data = centerloss.convert(tmp_path / "in", tmp_path / "data", like=None)["all"]
    model = centerloss.train(
        data, tmp_path / "run", weights=trained, steps=30, batch_size=12
    )
    old = weights(Model(trained))
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["conv2"], old["conv2"])
    for layer in ("classifier", "center_loss"):
        np.testing.assert_equal(start[layer][0][:2], old[layer][0][[3, 6]])
    assert not start["center_loss"][0][2].any()
    assert model.centers["c30"].any()
    assert model.run.trained_classes == {f"c{n}" for n in [*range(7), 30]}
    assert len(model.run.seen().hashes) == 140 + 36
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_an_imported_net_is_fine_tuned_with_its_centers(data, tmp_path):
    spec, old = caffe.NetSpec(), tmp_path / "old"
    spec.image = L.Input(shape={"dim": [1, 3, 16, 16]})
    for name, bottom, width in ("fc5", "image", 6), ("theirs", "fc5", 2):
        filler = {"type": "xavier"}
        spec[name] = L.InnerProduct(
            spec[bottom], num_output=width, weight_filler=filler
        )
    old.mkdir()
    loading.write_prototxt(old / "deploy.prototxt", spec.to_proto())
    loading.make_net(spec.to_proto(), fill=True).save(str(old / "model.caffemodel"))
    tables = {"centers": Table("theirs", "fc5", "distance")}
    about = ["c5", "gone"], ImageFormat(3, 16, 16), [127.5] * 3, 1 / 128
    Run(old, *about, "image", "fc5", tables).save()

    model = centerloss.train(data, tmp_path / "run", weights=old, steps=30, rate=0.01)
    before = read_weights(old / "model.caffemodel")
    start = read_weights(tmp_path / "run/initial.caffemodel")
    np.testing.assert_equal(start["fc5"], before["fc5"])
    np.testing.assert_equal(start["center_loss"][0][5], before["theirs"][0][0])
    assert (model.run.mean, model.run.scale) == about[2:]
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9
    with pytest.raises(Error, match="imported"):
        centerloss.train(data, old, resume=True)


def test_a_bare_caffemodel_gives_its_backbone_and_never_its_head(
    trained, data, tmp_path
):
    settings = TINY | {"steps": 1, "weights": trained / "model.caffemodel"}
    centerloss.train(data, tmp_path / "run", **settings)
    start = weights(
        Model(tmp_path / "run", weights=tmp_path / "run/initial.caffemodel")
    )
    np.testing.assert_equal(start["feature"], weights(Model(trained))["feature"])
    assert not start["center_loss"][0].any()


def test_a_backbone_of_ones_own(data, tmp_path):
    model = centerloss.train(data, tmp_path / "run", backbone=with_dropout, steps=30)
    with pytest.raises(Error, match="another backbone function"):
        centerloss.train(data, tmp_path / "run", backbone=lambda _, x: x, resume=True)
    features = Model(tmp_path / "run").embed(data / "test")
    assert features.shape == (56, 9) and np.abs(features).max() <= 1
    assert centerloss.evaluate(model, data)["trained"]["softmax"]["top1"] > 0.9


def test_the_joint_head_on_a_users_netspec():
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Input(shape=[{"dim": [2, 3]}, {"dim": [2]}], ntop=2)
    centerloss.add_joint_head(spec, spec.x, spec.y, 4, loss_weight=0.25, init="zero")
    layer = spec.to_proto().layer[-1]
    assert list(layer.loss_weight) == [0.25]
    assert not layer.center_loss_param.HasField("loss_weight")
    net = loading.make_net(spec.to_proto())
    losses = net.forward(x=np.full((2, 3), 2, "f4"), y=np.array([0, 3], "f4"))
    assert losses["center_loss"] == pytest.approx(6)
    assert losses["softmax_loss"] == pytest.approx(np.log(4))


@pytest.mark.parametrize(("classes", "kind"), [(1000, "BINARYPROTO"), (10**6, "HDF5")])
def test_the_builder_chooses_hdf5_by_size(tmp_path, classes, kind):
    names = [str(i) for i in range(classes)]
    data = centerloss.Dataset(
        tmp_path, names, [1] * classes, ImageFormat(1, 8, 8), [0], 1, {}
    )
    solver = centerloss.build_prototxts(
        centerloss.Recipe(feature_width=512), data
    ).solver
    assert solver.snapshot_format == getattr(solver, kind)
    assert solver.HasField("solver_mode")


def test_a_run_in_hdf5_resumes_and_loads(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_BINARYPROTO_VALUES", 0)
    monkeypatch.setattr(builder, "_HDF5_SNAPSHOT_VALUES", 0)
    centerloss.train(data, tmp_path / "run", **TINY)
    model = centerloss.train(data, tmp_path / "run", resume=True, steps=65)
    assert model.run.model.read_bytes()[1:4] == b"HDF"
    assert centerloss.evaluate(model, data)["trained"]["nearest_center"]["top1"] > 0.9


def test_gpu_without_one_is_a_clear_error(data, tmp_path):
    if caffe.gpu_count():
        pytest.skip("this machine has a GPU")
    result = run_cli("train", data, tmp_path / "run", "--gpu", status=1)
    assert "GPU" in result.stderr and not (tmp_path / "run").exists()


def test_help_loads_nothing_heavy():
    code = "import sys, centerloss.cli; print({'caffe', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
