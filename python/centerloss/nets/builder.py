"""The train, test and deploy nets and the solver for a recipe."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import caffe
from caffe import layers as L
from caffe.proto import caffe_pb2
from centerloss.data.dataset import Dataset
from centerloss.errors import Error
from centerloss.files import PathLike
from centerloss.nets.body import Body, build_body
from centerloss.nets.head import add_head, describe_head
from centerloss.nets.layers import input_layer
from centerloss.nets.loading import (
    SNAPSHOTS,
    count_values,
    make_net,
    path_text,
    write_prototxt,
)
from centerloss.objectives.base import CLASSIFIER
from centerloss.recipe import Recipe

_LABEL = "label"
# Saving as binaryproto holds a second copy of the weights, and HDF5 does not.
_HDF5_SNAPSHOT_VALUES = 64_000_000
_BLOB_VALUES = 2**31 - 1
_TESTS = 10  # In one run of `caffe train`.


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
    top = path_text(folder)
    solver.train_net = f"{top}/train.prototxt"
    solver.test_net[:] = [f"{top}/test.prototxt"] * len(solver.test_iter)
    solver.snapshot_prefix = f"{top}/{SNAPSHOTS}/model"
    solver.weights[:] = [f"{top}/{Path(name).name}" for name in solver.weights]


def input_scale(std: float) -> float:
    return 1 / std if abs(std) > 1e-6 else 1.0


def build_prototxts(
    recipe: Recipe, train: Dataset, test: Dataset | None = None, gpu: bool = False
) -> Prototxts:
    """Join the recipe's backbone with its losses on `train`."""
    recipe = recipe.sized_for(len(train))
    return Design(recipe, build_body(recipe, train.format), train).prototxts(test, gpu)


class Design:
    """A recipe's backbone and head on one training set."""

    def __init__(self, recipe: Recipe, body: Body, train: Dataset) -> None:
        if len(train.classes) < 2:
            raise Error(f"{train.path} has one class, and training needs two or more")
        if train.classless:
            raise Error(
                f"{train.path} has junk or distractor images, which have no class to "
                "learn; train on the train part"
            )
        if train.format.is_vector and recipe.augmentations:
            raise Error(f"{train.path} holds vectors, and augmentation is for images")
        self.recipe, self.body, self.train = recipe, body, train
        self.feature, self.tables = describe_head(recipe, body.feature)
        try:
            net = make_net(self._join(input_layer(body.input, train.format.shape), []))
        except caffe.Error as error:
            raise Error(
                f"the backbone does not fit images of {train.format}: {error}"
            ) from error
        scores = (recipe.sampled_classes or len(train.classes)) * (
            CLASSIFIER in self.tables
        )
        sizes = [
            min(scores, len(train.classes)),
            *(b.count for b in net.blobs.values()),
        ]
        # Caffe's own check of the memory comes only once the blobs can be shaped.
        if recipe.batch_size > (most := _BLOB_VALUES // max(sizes)):
            raise Error(
                f"a batch of {recipe.batch_size:,} images of {train.format} needs at "
                f"least {4 * recipe.batch_size * sum(sizes) / 1e9:,.0f} GB of memory, "
                f"and this net takes at most {most:,} at once; use a smaller "
                "--batch-size, with --iter-size to make up the step"
            )
        table = len(train.classes) * net.blobs[body.feature].count
        self._values = count_values(net) + len(self.tables) * table

    def prototxts(self, test: Dataset | None, gpu: bool) -> Prototxts:
        recipe, train = self.recipe, self.train
        if test and (test.classes != train.classes or test.format != train.format):
            raise Error(
                f"{test.path} has other classes or another image format than "
                f"{train.path}. Convert it with `--like {train.path}`; classes that "
                "are new to the net are for `centerloss evaluate`, after training"
            )
        solver = _solver(recipe, gpu)
        if self._values > _HDF5_SNAPSHOT_VALUES:
            solver.snapshot_format = solver.HDF5
        if test:
            # Tests only draw a curve, so they get a small share of the run's time.
            images = min(len(test), recipe.steps * recipe.batch_size // 50 + 1, 10_000)
            solver.test_iter.append(math.ceil(images / recipe.batch_size))
            solver.test_interval = math.ceil(recipe.steps / _TESTS)
            solver.test_initialization = False
        testing = self._head(accuracy=True, testing=True)
        image = input_layer(self.body.input, train.format.shape)
        return Prototxts(
            self._join(self._batches(train, training=True), self._head()),
            self._join(self._batches(test, training=False), testing) if test else None,
            self._join(image, self._head(deploy=True)),
            solver,
        )

    def without_data(self) -> Any:
        """The train net with an Input layer: it has every weight that a run has."""
        inputs = input_layer(self.body.input, self.train.format.shape)
        inputs.top.append(_LABEL)
        inputs.input_param.shape.add(dim=[1])
        return self._join(inputs, self._head())

    def _batches(self, data: Dataset, training: bool) -> Any:
        recipe, top = self.recipe, self.body.input
        settings = {
            "source": path_text(data.path),
            "batch_size": recipe.batch_size,
            "mean_value": self.train.mean,
            "scale": input_scale(self.train.std),
        }
        if training:
            settings |= {
                "per_class": recipe.images_per_class or None,
                "shuffle": None if recipe.shuffle else False,
                "augment": [name.upper() for name in recipe.augmentations],
            }
        return caffe_pb2.LayerParameter(
            name=top, type="Batch", top=[top, _LABEL], batch_param=settings
        )

    def _head(self, deploy: bool = False, **use: bool) -> list[Any]:
        net, name = caffe.NetSpec(), self.body.feature
        feature, label = net[name], net[_LABEL] = L.Input(ntop=2)
        classes = len(self.train.classes)
        add_head(net, feature, None if deploy else label, classes, self.recipe, **use)
        head = list(net.to_proto().layer[1:])
        theirs = {n for each in self.body.layers for n in (each.name, *each.top)}
        if clashes := theirs & {_LABEL, *(layer.name for layer in head)}:
            raise Error(
                f"the backbone has a layer or blob named {min(clashes)}, as the head "
                "does; rename it"
            )
        return head

    def _join(self, first: Any, head: list[Any]) -> Any:
        layers = [first, *self.body.layers, *head]
        return caffe_pb2.NetParameter(name=self.recipe.backbone_name, layer=layers)


def _solver(recipe: Recipe, gpu: bool) -> Any:
    """Fields that are None keep Caffe's defaults, and stay out of the file."""
    schedule: dict[str, Any] = {"lr_policy": "cosine"}
    if recipe.schedule == "drops":
        drops = sorted({round(share * recipe.steps) for share in recipe.drop_at} - {0})
        schedule = {"lr_policy": "multistep", "gamma": 0.1, "stepvalue": drops}
    return caffe_pb2.SolverParameter(
        type="Adam" if recipe.optimizer == "adam" else None,
        base_lr=recipe.rate,
        warmup_iter=recipe.warmup_steps or None,
        max_iter=recipe.steps,
        iter_size=recipe.iter_size if recipe.iter_size > 1 else None,
        momentum=recipe.momentum,
        weight_decay=recipe.weight_decay,
        precision="BFLOAT16" if recipe.precision == "bf16" else None,
        display=100,
        snapshot=min(math.ceil(recipe.steps / 2), 10_000),
        random_seed=recipe.seed,
        solver_mode="GPU" if gpu else "CPU",
        **schedule,
    )
