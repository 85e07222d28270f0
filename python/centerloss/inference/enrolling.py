"""`enrol`: changing a gallery in its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from centerloss.data.opening import Inputs
from centerloss.errors import Error
from centerloss.files import PathLike, check_output
from centerloss.inference.calibration import check_threshold
from centerloss.inference.gallery import KIND, Gallery, is_gallery
from centerloss.inference.model import Model
from centerloss.report import log


def enrol(
    model: Model,
    folder: PathLike,
    images: Inputs | None = None,
    *,
    remove: Sequence[str] = (),
    threshold: float | None = None,
    overwrite: bool = False,
    **options: Any,
) -> tuple[Gallery, int]:
    """Open or start the gallery `folder`, change it and save it.

    Returns it, and how many images were new. The options are `Gallery.enrol`'s.
    """
    if images is None and not remove and threshold is None:
        raise Error("give images to enrol, --remove or --threshold")
    check_threshold(threshold)
    check_output(Path(folder), KIND, overwrite=True)
    grows = is_gallery(Path(folder)) and not overwrite
    gallery = Gallery.open(folder, model) if grows else Gallery(model)
    if remove:
        gallery.remove(*remove)
    added = 0 if images is None else gallery.enrol(images, **options)
    if threshold is not None:
        gallery.own_threshold = threshold
    try:
        gallery.announce_threshold()  # It is saved too, so that predict starts fast.
    except Error as error:
        log.warning("Before predict can use it: %s", error)
    gallery.save(folder, overwrite)
    return gallery, added
