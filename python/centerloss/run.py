"""A run's folder: a net, its named class tables, and what it was trained on."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe.proto import caffe_pb2
from centerloss import upgrade
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.data.seen import SEEN, Seen
from centerloss.errors import Error
from centerloss.files import (
    NEWEST_VERSION,
    Kind,
    OutputFolder,
    PathLike,
    read_json,
    write_json,
)
from centerloss.nets.loading import SNAPSHOTS, read_prototxt, up_to
from centerloss.nets.weights import matrix, read_weights
from centerloss.objectives.base import CENTERS as CENTERS
from centerloss.objectives.base import CLASSIFIER as CLASSIFIER
from centerloss.objectives.base import Table as Table
from centerloss.recipe import Recipe
from centerloss.report import log

MARKER = "run.json"
INITIAL = "initial.caffemodel"  # The weights at step 0, unless they were random.
_MODEL = "model.caffemodel"
KIND = Kind("run", MARKER, ("recipe", "classes", "format"), upgrade.RUN_FILES)


@dataclass(frozen=True)
class Run:
    """The net's input is (pixels in `format` - `mean`) * `scale`."""

    path: Path
    classes: list[str]  # The rows of the tables.
    format: ImageFormat
    mean: list[float]
    scale: float
    input: str = "data"  # This and `feature` are blobs of the deploy net.
    feature: str = "feature"
    tables: dict[str, Table] = field(default_factory=dict)  # CLASSIFIER, CENTERS.
    recipe: Recipe | None = None  # None if the net was trained elsewhere.
    trained_steps: int = 0  # Of `model`.
    best: dict[str, Any] | None = None  # The step, metric and value of `best_model`.
    data: str | None = None  # The digest of the set that `train` was given, if known.
    # What only the runs that this one was fine-tuned from were trained on.
    earlier_classes: list[str] = field(default_factory=list)
    # The paths of the "val" and "test" sets whose curves it draws, from `path`.
    watched: dict[str, str] = field(default_factory=dict)
    # For each of those, by digest: whether its class names mean the trained classes.
    same_classes: dict[str, bool] = field(default_factory=dict)
    # Whether `seen` lists every image behind its weights, from their random start on.
    history_known: bool = False
    made_in: int = NEWEST_VERSION  # The format version that it was started in.

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        folder = Path(path).resolve()
        if not is_run(folder):
            inner = sorted(folder.glob(f"*/{MARKER}"))
            hint = (
                f"; did you mean {Path(path, inner[0].parent.name)}?" if inner else ""
            )
            raise Error(f"{path} is not a run's folder: it has no {MARKER}{hint}")
        stored = read_json(folder / MARKER, *KIND.keys, "mean", "scale")
        try:
            stored = upgrade.run(stored, lambda: _deploy(folder))
            stored["format"] = ImageFormat(**stored["format"])
            stored["tables"] = {k: Table(**v) for k, v in stored["tables"].items()}
            if stored["recipe"] is not None:
                stored["recipe"] = Recipe.create(**stored["recipe"])
            return cls(folder, **stored)
        except (TypeError, AttributeError, KeyError) as error:
            raise Error(f"{folder / MARKER} is damaged: {error}") from error

    @classmethod
    def owning(cls, weights: PathLike) -> "Run | None":
        """The run that wrote this caffemodel, if it still lies there."""
        path = Path(weights).resolve()
        folder = path.parents[path.parent.name == SNAPSHOTS] if path.is_file() else None
        if folder and is_run(folder):
            ours = OutputFolder(folder, KIND).files or ()
            if path in ours or path in snapshots_in(folder):
                return cls.open(folder)
        return None

    @property
    def folder(self) -> OutputFolder:
        return OutputFolder(self.path, KIND)

    def save(self) -> None:
        content = {f.name: getattr(self, f.name) for f in fields(self)[1:]} | {
            "format": asdict(self.format),
            "tables": {name: asdict(table) for name, table in self.tables.items()},
            "recipe": self.recipe and self.recipe.to_json(),
        }
        write_json(self.path / MARKER, content, NEWEST_VERSION)

    @property
    def model(self) -> Path:
        return self.path / _MODEL

    @property
    def best_model(self) -> Path:
        return self.path / "best.caffemodel"

    @property
    def own_recipe(self) -> Recipe:
        if self.recipe is None:
            raise Error(
                f"{self.path} was imported, so it has no training to go on with; "
                f"fine-tune into a new folder with `--weights {self.path}`"
            )
        return self.recipe

    def weights(self) -> Path:
        """The final model, or the latest snapshot of an unfinished run."""
        states = self.solver_states()
        step = max(states, default=0)
        if self.model.is_file() and step <= self.trained_steps:
            return self.model
        if not states:
            raise Error(f"{self.path} has no weights yet; train it with --resume")
        log.warning("%s: using its latest snapshot, of step %d", self.path, step)
        return weights_of(states[step])

    def solver_states(self) -> dict[int, Path]:
        """The whole snapshots by step, oldest first. Caffe writes the state last."""
        files = snapshots_in(self.path).items()
        return dict(
            sorted((n, file) for file, n in files if "solverstate" in file.name)
        )

    def deploy(self) -> Any:
        return _deploy(self.path)

    def backbone(self) -> Any:
        """The layers of the deploy net that make the feature and the tables' inputs."""
        inputs = [table.input for table in self.tables.values()]
        return up_to(self.deploy(), [self.feature, *inputs])

    def rows(
        self, name: str, weights: Path | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """A table's rows and their biases, read-only and mapped from the file."""
        table, weights = self.tables[name], weights or self.weights()
        blobs, count = read_weights(weights).get(table.layer, []), len(self.classes)
        try:
            rows = np.asarray(matrix(blobs[table.blob]), np.float32)
            rows = rows.reshape(count, rows.shape[-1])
            if table.bias is None:
                return rows, None
            return rows, np.asarray(blobs[table.bias], np.float32).reshape(count)
        except (IndexError, ValueError):
            raise Error(
                f"{weights} holds another net's weights: it has no layer "
                f"{table.layer} with a row for each of {count:,} classes"
            ) from None

    @property
    def trained_classes(self) -> set[str]:
        return {*self.classes, *self.earlier_classes}

    def seen(self) -> Seen | None:
        """The images that it is known to have been trained on. See `history_known`."""
        if (self.path / SEEN).is_file():
            return Seen.load(self.path / SEEN, self.data)
        if self.made_in > 1:
            return None
        # Format version 1 has only the place where its training set lay.
        with suppress(Error, OSError, IndexError):
            net = read_prototxt(self.path / "train.prototxt", caffe_pb2.NetParameter())
            source = upgrade.reader(net).source
            if source and self.was_started_on(data := Dataset.open(source)):
                return Seen.of(data)
        return None

    def was_started_on(self, data: Dataset) -> bool:
        if self.data:
            return self.data == data.digest
        # Format version 1 has no digest, but its mean is an exact sum of the pixels.
        ours = self.classes, self.format, self.mean
        return ours == (data.classes, data.format, data.mean)


def is_run(path: PathLike) -> bool:
    OutputFolder(Path(path), KIND).recover()
    return Path(path, MARKER).is_file()


def snapshots_in(folder: Path) -> dict[Path, int]:
    """The models and solver states that Caffe saved for a run, each with its step."""
    name = re.compile(r"model_iter_(\d+)\.(caffemodel|solverstate)(\.h5)?")
    files = (folder / SNAPSHOTS).glob("model_iter_*")
    return {
        file: int(found[1]) for file in files if (found := name.fullmatch(file.name))
    }


def has_weights(folder: Path) -> bool:
    """Whether a run's folder holds any trained weights, even if it does not open."""
    return (folder / _MODEL).exists() or bool(snapshots_in(folder))


def weights_of(state: Path) -> Path:
    """The model that was saved with a solver state."""
    return state.with_name(state.name.replace(".solverstate", ".caffemodel"))


def _deploy(folder: Path) -> Any:
    return read_prototxt(folder / "deploy.prototxt", caffe_pb2.NetParameter())
