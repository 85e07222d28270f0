"""The train, test and deploy nets and the solver for a recipe."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.nets.backbones import add_backbone
from centerloss.nets.head import CENTER_LOSS, add_joint_head
from centerloss.nets.loading import (
    count_values,
    make_net,
    needs_hdf5,
    with_centers,
    write_prototxt,
)
from centerloss.recipe import Recipe

SNAPSHOTS = "snapshots"
_TESTS = 10  # In one run.


@dataclass(frozen=True)
class Prototxts:
    """Caffe's own protobuf messages, which may be edited before they are written."""

    train: Any
    test: Any | None
    deploy: Any
    solver: Any

    def write(self, folder: PathLike) -> None:
        """Write train, test, deploy and solver.prototxt, and make `snapshots/`."""
        (Path(folder) / SNAPSHOTS).mkdir(parents=True, exist_ok=True)
        point_solver(self.solver, Path(folder).resolve())
        for name, message in vars(self).items():
            if message is not None:
                write_prototxt(Path(folder, f"{name}.prototxt"), message)


def point_solver(solver: Any, folder: Path) -> None:
    """Make `solver` use the nets in `folder`, and snapshot there."""
    solver.train_net = str(folder / "train.prototxt")
    solver.test_net[:] = [str(folder / "test.prototxt")] * len(solver.test_iter)
    solver.snapshot_prefix = str(folder / SNAPSHOTS / "model")
    solver.weights[:] = [str(folder / Path(name).name) for name in solver.weights]


def input_scale(std: float) -> float:
    return 1 / std if std > 1e-6 else 1.0


def build_prototxts(
    recipe: Recipe, train: Dataset, test: Dataset | None = None, gpu: bool = False
) -> Prototxts:
    """Join the recipe's backbone with softmax loss and center loss on `train`."""
    if len(train.classes) < 2:
        raise Error(f"{train.path} has one class, and training needs two or more")
    if test and (test.classes != train.classes or test.format != train.format):
        raise Error(
            f"{test.path} has other classes or another image format than "
            f"{train.path}. Convert it with `--like {train.path}`; classes that are "
            "new to the net are for `centerloss evaluate`, after training"
        )
    recipe = recipe.sized_for(len(train))
    classes = len(train.classes)
    solver = _solver(recipe, _count_weights(recipe, train.format, classes), gpu)
    if test:
        # Tests only draw a curve, so they get a small share of the run's time.
        images = min(len(test), recipe.steps * recipe.batch_size // 50 + 1, 10_000)
        solver.test_iter.append(math.ceil(images / recipe.batch_size))
        solver.test_interval = math.ceil(recipe.steps / _TESTS)
        solver.test_initialization = False
    return Prototxts(
        _data_net(recipe, train, train, training=True),
        _data_net(recipe, test, train, training=False) if test else None,
        build_deploy(recipe, train.format, classes),
        solver,
    )


def build_deploy(recipe: Recipe, format: ImageFormat, classes: int) -> Any:
    net = caffe.NetSpec()
    net.data = L.Input(shape={"dim": [1, *format.shape]})
    add_joint_head(net, add_backbone(net, net.data, recipe, format), None, classes)
    return _named(net, recipe)


def _data_net(recipe: Recipe, data: Dataset, train: Dataset, training: bool) -> Any:
    transform: dict[str, Any] = {
        "mean_value": train.mean,
        "scale": input_scale(train.std),
    }
    if training and recipe.mirror:
        transform["mirror"] = True
    net = caffe.NetSpec()
    net.data, net.label = L.Data(
        source=str(data.path),
        backend=P.Data.LMDB,
        batch_size=recipe.batch_size,
        transform_param=transform,
        ntop=2,
    )
    add_joint_head(
        net,
        add_backbone(net, net.data, recipe, data.format),
        net.label,
        len(train.classes),
        loss_weight=recipe.loss_weight,
        alpha=recipe.alpha,
        init=recipe.init,
        accuracy=not training,
    )
    return _named(net, recipe)


def _named(net: Any, recipe: Recipe) -> Any:
    proto = net.to_proto()
    proto.name = recipe.to_json()["backbone"]
    return proto


def _count_weights(recipe: Recipe, format: ImageFormat, classes: int) -> int:
    """Set up the net with one class, which also shows that it fits the images."""
    try:
        net = make_net(with_centers(build_deploy(recipe, format, 1)))
    except caffe.Error as error:
        raise Error(f"the backbone does not fit images of {format}: {error}") from error
    feature_width: int = net.params[CENTER_LOSS][0].count
    return count_values(net) + (classes - 1) * (2 * feature_width + 1)


def _solver(recipe: Recipe, weights: int, gpu: bool) -> Any:
    kind = caffe_pb2.SolverParameter
    drops = {round(share * recipe.steps) for share in recipe.drop_at}
    solver = kind(
        base_lr=recipe.rate,
        lr_policy="multistep",
        gamma=0.1,
        stepvalue=sorted(drops - {0}),
        max_iter=recipe.steps,
        momentum=recipe.momentum,
        weight_decay=recipe.weight_decay,
        display=100,
        snapshot=min(math.ceil(recipe.steps / 2), 10_000),
        random_seed=recipe.seed,
        solver_mode=kind.GPU if gpu else kind.CPU,
    )
    if recipe.iter_size > 1:
        solver.iter_size = recipe.iter_size
    if needs_hdf5(weights):
        solver.snapshot_format = kind.HDF5
    return solver
