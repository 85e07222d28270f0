"""Telling the names of a data set's parts from the names of classes."""

import re
from collections.abc import Iterable

_WORDS = {
    "train": "train|training",
    "val": "val|valid|validation|validate|dev|development",
    "test": "test|testing|t10k|holdout",
    "eval": "eval|evaluation",
    "query": "query|queries|probes?",
    "gallery": "gallery",
}
# Chinese, Japanese and Korean put no space between words.
_UNSPACED = {
    "train": "训练|訓練|学習|학습|훈련",
    "val": "验证|驗證|検証|검증",
    "test": "测试|測試|テスト|테스트",
}
_PATTERNS = {
    part: re.compile(
        rf"(?<![a-z])({words})(set|data|dataset|images|split)?(?![a-z])"
        rf"|{_UNSPACED.get(part, '(?!)')}"
    )
    for part, words in _WORDS.items()
}
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


def part_of(name: str) -> str:
    """The part that a name such as "TrainData" or "val2017" stands for, or ""."""
    words = _CAMEL_HUMP.sub(" ", name).lower()
    return next((part for part, known in _PATTERNS.items() if known.search(words)), "")


def divide(names: Iterable[str]) -> dict[str, str]:
    """The name of each part, if the `names` are those of two or more parts."""
    parts: dict[str, str] = {}
    for name in names:
        # Any other name means classes, one of which may well be called "train".
        if not (part := part_of(name)) or parts.setdefault(part, name) != name:
            return {}
    if "query" in parts and "gallery" not in parts and "test" in parts:
        parts["gallery"] = parts.pop("test")
    if "eval" in parts:
        if "test" in parts and "val" in parts:
            return {}
        parts["val" if "test" in parts else "test"] = parts.pop("eval")
    return parts if len(parts) > 1 else {}
