"""Animate the test digits' features as a net trains, without center loss and with it.

Usage: python animate.py OUT [STEPS]

OUT gets the data, both runs, and features.gif.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import animation
from matplotlib.figure import Figure

import centerloss

if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
out, steps = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) == 3 else 1500
data = centerloss.convert_digits(out / "data", overwrite=True)


def record(name: str, loss_weight: float) -> list[tuple[int, float, np.ndarray]]:
    """Train one run, and return the step, accuracy and features of each frame."""
    frames = []

    def add_frame(
        step: int, figures: dict[str, float], model: centerloss.Model
    ) -> None:
        frames.append((step, figures["accuracy"], model.embed(data["test"])))

    centerloss.train(
        data,
        out / name,
        backbone="lenet++",
        width=16,
        batch_size=64,
        steps=steps,
        drop_at=0.75,
        loss_weight=loss_weight,
        check_every=max(steps // 50, 1),
        callback=add_frame,
        overwrite=True,
    )
    return frames


runs = {"Softmax": record("softmax", 0), "Softmax + center loss": record("center", 0.1)}
figure = Figure((8, 4), layout="constrained")
panels = figure.subplots(1, 2)


def draw(frame: int) -> None:
    for axes, (title, frames) in zip(panels, runs.items(), strict=True):
        step, accuracy, features = frames[frame]
        reach = 1.05 * np.abs(features).max()
        axes.clear()
        dots = axes.scatter(*features.T, 6, data["test"].labels, cmap="tab10", lw=0)
        axes.set(
            xlim=(-reach, reach), ylim=(-reach, reach), aspect=1, xticks=[], yticks=[]
        )
        axes.set_title(f"{title}\nstep {step:,}, accuracy {accuracy:.1%}")
    axes.legend(*dots.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5))


count = len(runs["Softmax"])
frames = [*range(count), *[count - 1] * (count // 4)]  # It rests on the last.
movie = animation.FuncAnimation(figure, draw, frames)
movie.save(out / "features.gif", animation.PillowWriter(fps=8), dpi=80)
print(f"See {out / 'features.gif'}")
