"""Whole nets on the engines, against Caffe's own layers and against PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rig import BIN

import caffe
from caffe.proto import caffe_pb2
from centerloss.nets.loading import as_file, write_prototxt

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from training_step import CaffeSolver, batch  # noqa: E402
from training_step_nets import build  # noqa: E402

NETS = {
    "lenet++": lambda: build("lenet++", (12, 1, 28, 28), 5, width=16),
    "convnet": lambda: build("convnet", (12, 3, 24, 20), 5, width=16),
    "resnet18": lambda: build("resnet18", (12, 1, 40, 40), 5, width=8),
}


def settings(**more):
    return caffe_pb2.SolverParameter(
        **{"base_lr": 0.002, "momentum": 0.9, "weight_decay": 0.05, **more},
        lr_policy="fixed",
        random_seed=3,
    )


def assert_same_moves(start, found, expected):
    """Compares how far the weights moved, which the weights themselves would hide.

    Rounding can put a value on the other side of a ReLU or a maximum, so this is
    far looser than the tests of single layers.
    """
    for name, blobs in expected.items():
        for i, blob in enumerate(blobs):
            gap = np.linalg.norm(found[name][i] - blob)
            assert gap <= 0.005 * np.linalg.norm(blob - start[name][i]), (name, i)


def train(net, solver, device="cpu", prepare=lambda net: None):
    trainer = CaffeSolver(net, solver, gpu=device == "gpu")
    prepare(trainer.net)
    start = trainer.weights()
    trainer.feed(*batch(net))
    for _ in range(2):
        trainer.step()
    return start, trainer.weights()


@pytest.mark.parametrize("name", NETS)
def test_training_follows_pytorch(name, device):
    from training_step_torch import TorchSolver

    net = NETS[name]()
    start, found = train(net, settings(), device)
    twin = TorchSolver(net, settings(), start, "cpu", channels_last=False)
    twin.feed(*batch(net))
    for _ in range(2):
        twin.step()
    expected = {
        name: [p.detach().numpy() for p in module.parameters()]
        for name, module in twin.twin.learned.items()
    }
    assert sum(map(len, expected.values())) > 10
    assert_same_moves(start, found, expected)


def freeze(net):
    """As in fine-tuning: the first stage fixed, and no learning in the next Scale."""
    for layer in net.layer:
        blobs = {"conv1": 1, "bn1": 3, "bn1_scale": 2, "bn2_scale": 1}.get(
            layer.name, 0
        )
        for _ in range(blobs):
            layer.param.add(lr_mult=0, decay_mult=0)
    return net


@pytest.mark.parametrize(
    ("net", "solver"),
    [
        (NETS["resnet18"], {"iter_size": 3}),
        (NETS["lenet++"], {"iter_size": 2, "clip_gradients": 0.05}),
        (NETS["convnet"], {"regularization_type": "L1"}),
        (NETS["convnet"], {"type": "Nesterov"}),
        (lambda: freeze(NETS["convnet"]()), {}),
    ],
    ids=["iter_size", "clipped", "L1", "Nesterov", "frozen"],
)
def test_training_follows_caffes_own_layers(net, solver, device, monkeypatch):
    start, found = train(net(), settings(**solver), device)
    monkeypatch.setenv("CAFFE_ENGINE", "CAFFE")
    _, expected = train(net(), settings(**solver))
    assert_same_moves(start, found, expected)
    # Or the two runs were of the same code.
    assert any(not np.array_equal(found[k][0], expected[k][0]) for k in found)


@pytest.mark.parametrize("hook", ["after_forward", "after_backward"])
def test_a_callback_sees_every_layer(hook, device):
    seen, net = [], NETS["convnet"]()
    start, expected = train(net, settings(), device)
    _, found = train(
        net, settings(), device, lambda net: getattr(net, hook)(seen.append)
    )
    assert sorted(seen) == sorted(2 * list(range(max(seen) + 1)))
    assert_same_moves(start, found, expected)


def test_a_trained_model_scores_the_same_in_caffes_own_layers(tmp_path, monkeypatch):
    net = NETS["resnet18"]()
    trainer = CaffeSolver(net, settings())
    trainer.feed(*batch(net))
    trainer.solver.step(3)
    trainer.net.save(tmp_path / "model")
    del net.layer[-2:]  # Without the losses, nothing is saved for a backward pass.
    scores = []
    for engine in ("DEFAULT", "CAFFE"):
        monkeypatch.setenv("CAFFE_ENGINE", engine)
        with as_file(net) as path:
            deploy = caffe.Net(path, caffe.TEST, weights=tmp_path / "model")
        for shape in [(9, 1, 40, 40), (1, 1, 75, 33)]:
            deploy.blobs["data"].reshape(*shape)
            deploy.blobs["data"].data[...] = np.random.default_rng(1).normal(size=shape)
            scores.append(deploy.forward()["classifier"].copy())
    assert scores[0].std() > 0.1
    np.testing.assert_allclose(np.vstack(scores[:2]), np.vstack(scores[2:]), atol=2e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_repeats_bit_for_bit(threads, tmp_path):
    net = build("resnet18", (12, 1, 64, 64), 5, width=16)
    source = net.layer[0]
    source.type = "DummyData"
    source.dummy_data_param.shape.extend(source.input_param.shape)
    source.dummy_data_param.data_filler.add(type="gaussian")
    source.dummy_data_param.data_filler.add(type="constant", value=2)
    solver = settings(
        net_param=net, max_iter=3, snapshot_prefix="run", solver_mode="CPU"
    )
    write_prototxt(tmp_path / "solver.prototxt", solver)
    models = []
    for _ in range(2):
        subprocess.run(
            [BIN / "caffe", "train", "-solver", "solver.prototxt"],
            cwd=tmp_path,
            env={
                **os.environ,
                "OMP_NUM_THREADS": str(threads),
                "OMP_WAIT_POLICY": "passive",
            },
            check=True,
            capture_output=True,
        )
        model = tmp_path / "run_iter_3.caffemodel"
        models.append(model.read_bytes())
        model.unlink()
    assert models[0] == models[1]


def test_the_benchmark_times_a_users_net(tmp_path):
    write_prototxt(tmp_path / "mine.prototxt", NETS["convnet"]())
    command = [
        sys.executable,
        BENCHMARKS / "training_step.py",
        tmp_path / "mine.prototxt",
    ]
    arguments = ["--shape", "4", "3", "16", "16", "--rounds", "1"]
    table = subprocess.check_output(command + arguments, text=True).splitlines()[2:]
    cells = [row.split("|") for row in table]
    assert [row[2].strip()[:5] for row in cells[:3]] == ["Ours", "PyTor", "PyTor"]
    assert all(float(row[3]) > 0 for row in cells)


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-c", "import caffe"], [BIN / "caffe", "--version"]],
    ids=["pycaffe", "caffe"],
)
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(command):
    def spins(**settings):
        kept = {k: v for k, v in os.environ.items() if "OMP_" not in k}
        environment = kept | settings | {"OMP_DISPLAY_ENV": "verbose"}
        shown = subprocess.run(command, env=environment, capture_output=True, text=True)
        return re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown.stderr)

    passive = spins(OMP_WAIT_POLICY="passive")
    if not passive:
        pytest.skip("needs GNU's OpenMP")
    assert set(passive) == {"0"}
    assert "1500" in spins()
