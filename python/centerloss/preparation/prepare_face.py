"""Finding faces with OpenCV's YuNet, and aligning them by five landmarks."""

import base64
import math
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# insightface's eyes, nose and mouth corners in a crop of 112 px, as x + iy.
_TEMPLATE = np.array([38.2946, 73.5318, 56.0252, 41.5493, 70.7299]) + 1j * np.array(
    [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]
)
_SIDE = 112
_CONTEXT = 192  # The side of the view in which a face's landmarks are found again.
_LEAST_SCORE, _LEAST_SECOND_SCORE = 0.6, 0.75
_LARGEST, _SMALLEST = 1280, 160  # Of the pyramid's longer sides.
_DETECTING = threading.Lock()

Pixels = NDArray[np.uint8]  # (rows, columns, RGB)


class Face(NamedTuple):
    box: NDArray[np.float64]  # Left, top, right, bottom.
    landmarks: NDArray[np.complex128]


def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise ImportError(
            "finding faces needs OpenCV: pip install opencv-python-headless"
        ) from None
    return cv2


@lru_cache(2)
def load_detector(encoded: str) -> Any:
    """From the detector's ONNX file in Base64, as a format holds it."""
    model = np.frombuffer(base64.b64decode(encoded), np.uint8)
    return opencv().FaceDetectorYN.create(
        "onnx", model, model[:0], (32, 32), _LEAST_SCORE
    )


def find_faces(pixels: Pixels, detector: str) -> list[Face]:
    """From left to right."""
    cv2, (height, width) = opencv(), pixels.shape[:2]
    # YuNet finds faces of about 10 to 300 px, so larger ones need a smaller image.
    scale, found = min(_LARGEST / max(height, width), 1.0), list[Any]()
    while not found or scale * max(height, width) >= _SMALLEST:
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        rows = _detect(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), detector)
        rows[:, :14] *= np.tile([width / size[0], height / size[1]], 7)
        found.append(rows)
        scale /= 3
    rows, faces = np.vstack(found), list[Face]()
    for row in rows[np.argsort(-rows[:, 14], kind="stable")]:
        box = np.r_[row[:2], row[:2] + row[2:4]].clip(0, [width, height] * 2)
        if not any(_overlap(box, face.box) > 0.5 for face in faces):
            landmarks = _refined(pixels, _landmarks(row), detector)
            faces += [] if landmarks is None else [Face(box, landmarks)]
    return sorted(faces, key=lambda face: float(face.box[0]))


def align(pixels: Pixels, face: Face, width: int, height: int) -> Pixels:
    """The template fills the height, and stays in the middle of any width."""
    target = _TEMPLATE * height / _SIDE + (width - height) / 2
    return _warp(pixels, *_similarity(face.landmarks, target), width, height)


def _detect(pixels: Pixels, detector: str) -> NDArray[np.float64]:
    """A row for each face: x, y, width and height, five landmarks, and a score."""
    # A face that fills the image is found only with room around it.
    margin = 32
    padded = np.pad(pixels[..., ::-1], ((margin, margin), (margin, margin), (0, 0)))
    with _DETECTING:
        net = load_detector(detector)
        net.setInputSize(padded.shape[1::-1])
        found = net.detect(padded)[1]
    rows = np.zeros((0, 15)) if found is None else found.astype(float)
    rows[:, [0, 1, *range(4, 14)]] -= margin
    return rows[np.isfinite(rows).all(axis=1)]


def _landmarks(row: NDArray[np.float64]) -> NDArray[np.complex128]:
    return row[4:14:2] + 1j * row[5:14:2]


def _refined(
    pixels: Pixels, landmarks: NDArray[np.complex128], detector: str
) -> NDArray[np.complex128] | None:
    """Found again, more exactly, on the upright face and its mirror image; or None."""
    target = _TEMPLATE + (_CONTEXT - _SIDE) / 2 * (1 + 1j)
    factor, shift = _similarity(landmarks, target)
    view, found = _warp(pixels, factor, shift, _CONTEXT, _CONTEXT), []
    for mirrored in (False, True):
        for row in _detect(view[:, ::-1] if mirrored else view, detector):
            points = _landmarks(row)
            if mirrored:  # Left and right change places.
                points = (_CONTEXT - 1 - points.conj())[[1, 0, 2, 4, 3]]
            if abs((points - target).mean()) < _SIDE / 4:
                found.append((points, row[14]))
                break
    if sum(score for _, score in found) / 2 < _LEAST_SECOND_SCORE:
        return None
    mean: NDArray[np.complex128] = np.mean([points for points, _ in found], axis=0)
    return (mean - shift) / factor


def _similarity(
    points: NDArray[np.complex128], target: NDArray[np.complex128]
) -> tuple[complex, complex]:
    """The least-squares turn, scale and shift: target = factor * points + shift."""
    factor, shift = np.polyfit(points, target, 1)
    return complex(factor), complex(shift)


def _warp(
    pixels: Pixels, factor: complex, shift: complex, width: int, height: int
) -> Pixels:
    """Black beyond the image. Supersampled, since warpAffine does not antialias."""
    cv2, times = opencv(), min(math.ceil(1 / abs(factor) - 0.25) or 1, 16)
    a, b = factor * times, shift * times + (times - 1) / 2 * (1 + 1j)
    matrix = np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])
    large = cv2.warpAffine(pixels, matrix, (width * times, height * times))
    small: Pixels = cv2.resize(large, (width, height), interpolation=cv2.INTER_AREA)
    return small


def _overlap(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """The share of the smaller box that lies in both."""
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    smaller = min(np.prod(box[2:] - box[:2]) for box in (first, second))
    return float(sides.clip(0).prod() / max(smaller, 1))
