"""Running a net that fixes its batch size."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def in_batches(
    run: Callable[[NDArray[Any]], Mapping[str, NDArray[Any]]],
    inputs: NDArray[Any],
    size: int,
) -> dict[str, NDArray[Any]]:
    """Run a net that takes `size` images, no more and no fewer, on any number."""
    count = len(inputs)
    filled = np.resize(inputs, (count + -count % size, *inputs.shape[1:]))
    parts = [run(filled[start : start + size]) for start in range(0, count, size)]
    return {k: np.concatenate([part[k] for part in parts])[:count] for k in parts[0]}
