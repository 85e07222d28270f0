"""Write the recipe's prototxts for reading, a layer to a line, into this folder."""

from pathlib import Path

from google.protobuf import text_format

import centerloss
from centerloss.data.readers.gnt import FORMAT, gb2312_level1

HEADER = "# Written by prototxts.py. See README.md before training with it.\n"


def stand_in(path: str, images_per_class: int) -> centerloss.Dataset:
    """A data set of about CASIA's size. The mean and deviation are round guesses."""
    classes = sorted(gb2312_level1())
    counts = [images_per_class] * len(classes)
    return centerloss.Dataset(Path(path), classes, counts, FORMAT, [225], 50, {})


def texts() -> dict[str, str]:
    built = centerloss.build_prototxts(
        centerloss.Recipe.create(backbone="resnet50"),
        stand_in("examples/hccr/data/train", 714),
        stand_in("examples/hccr/data/test", 60),
        gpu=True,
    )
    built.solver.train_net = "examples/hccr/train.prototxt"
    built.solver.test_net.append("examples/hccr/test.prototxt")
    built.solver.snapshot_prefix = "examples/hccr/resnet50"
    result = {"solver": HEADER + text_format.MessageToString(built.solver)}
    for name in ("train", "test", "deploy"):
        net = getattr(built, name)
        lines = (text_format.MessageToString(x, as_one_line=True) for x in net.layer)
        layers = "".join(f"layer {{ {line} }}\n" for line in lines)
        result[name] = f'{HEADER}name: "{net.name}"\n{layers}'
    return result


if __name__ == "__main__":
    for name, text in texts().items():
        Path(__file__).with_name(f"{name}.prototxt").write_text(text)
