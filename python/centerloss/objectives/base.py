"""What every objective is made of."""

from dataclasses import dataclass

CLASSIFIER, CENTERS = "classifier", "centers"


@dataclass(frozen=True)
class Table:
    """Where a caffemodel keeps a row for each class, and how a feature x is scored.

    "dot" is x . row + bias, "cosine" is scale * cos(x, row), and "distance" is
    -|x - row|, where a row of zeros is one that has not started.
    """

    layer: str  # Of the caffemodel; the deploy net need not have it.
    input: str  # The deploy net's blob that holds x.
    scoring: str
    blob: int = 0
    bias: int | None = None  # The blob of the biases.
    scale: float = 1.0
