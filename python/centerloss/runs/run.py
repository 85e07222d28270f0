"""A run's folder: what is in it, and its `run.json`."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from centerloss.data.images import ImageFormat
from centerloss.errors import Error
from centerloss.files import PathLike, read_json, write_json
from centerloss.nets.builder import SNAPSHOTS
from centerloss.recipe import Recipe

MARKER = "run.json"


@dataclass(frozen=True)
class Run:
    """The net's input is (pixels in `format` - `mean`) * `scale`."""

    path: Path
    recipe: Recipe
    classes: list[str]
    format: ImageFormat
    mean: list[float]
    scale: float
    trained_steps: int = 0  # Of `model.caffemodel`.

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        folder = Path(path).resolve()
        if not (folder / MARKER).is_file():
            inner = sorted(folder.glob(f"*/{MARKER}"))
            hint = (
                f"; did you mean {Path(path, inner[0].parent.name)}?" if inner else ""
            )
            raise Error(f"{path} is not a run's folder: it has no {MARKER}{hint}")
        keys = ("recipe", "classes", "format", "mean", "scale", "trained_steps")
        stored = read_json(folder / MARKER, *keys)
        stored["recipe"] = Recipe.create(**stored["recipe"])
        stored["format"] = ImageFormat(**stored["format"])
        return cls(folder, *(stored[key] for key in keys))

    def save(self) -> None:
        content = vars(self) | {
            "recipe": self.recipe.to_json(),
            "format": asdict(self.format),
        }
        del content["path"]
        write_json(self.path / MARKER, content)

    @property
    def model(self) -> Path:
        return self.path / "model.caffemodel"

    def solver_states(self) -> dict[int, Path]:
        """The whole snapshots by step, oldest first. Caffe writes the state last."""
        states = {}
        for file in (self.path / SNAPSHOTS).glob("model_iter_*"):
            if match := re.fullmatch(
                r"model_iter_(\d+)\.solverstate(\.h5)?", file.name
            ):
                states[int(match[1])] = file
        return dict(sorted(states.items()))


def weights_of(state: Path) -> Path:
    """The model that was saved with a solver state."""
    return state.with_name(state.name.replace(".solverstate", ".caffemodel"))
