"""The losses that a net can be trained with. A new one is a file here, and in `ALL`.

Nothing in this package imports Caffe or NumPy, so that `--help` stays quick.
"""

import math
import re
from dataclasses import fields

from centerloss.errors import Error
from centerloss.objectives.base import Objective
from centerloss.objectives.center import Center
from centerloss.objectives.margins import ArcFace, CosFace
from centerloss.objectives.pairs import Contrastive, Triplet
from centerloss.objectives.softmax import Softmax

ALL: list[type[Objective]] = [Softmax, CosFace, ArcFace, Center, Triplet, Contrastive]
DEFAULT = "softmax+center"

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse(text: str) -> list[Objective]:
    """The objectives of a text such as `cosface:margin=0.2:scale=64+center`."""
    # The plus sign in 1e+3 joins nothing.
    terms = re.split(r"\+(?!\d)", "".join(text.lower().split()))
    objectives = [_parse_one(*term.split(":")) for term in terms]
    names = [objective.name for objective in objectives]
    if len(set(names)) < len(names):
        raise Error(f"the loss {text} names one objective twice")
    if len(rivals := [o.name for o in objectives if o.classifies]) > 1:
        raise Error(f"{' and '.join(rivals)} each have a classifier; choose one")
    if names == [Center.name]:
        raise Error(
            f"center loss alone makes all features alike; join it with another, as in "
            f"{DEFAULT}"
        )
    return objectives


def spell(text: str) -> str:
    """One spelling for texts that mean the same."""
    return "+".join(map(str, parse(text)))


def uses_lambda(text: str) -> bool:
    return any(isinstance(objective, Center) for objective in parse(text))


def for_training(text: str, center_weight: float) -> list[Objective]:
    """Without center loss the centers still follow their classes, to predict by."""
    others = [o for o in parse(text) if not isinstance(o, Center)]
    return [*others, Center(center_weight if uses_lambda(text) else 0.0)]


def title(text: str, center_weight: float) -> str:
    """What tables and pictures call this loss."""
    *others, center = for_training(text, center_weight)
    names = [objective.title + objective.changes(" ") for objective in others]
    if center.weight:
        names.append(f"center, λ = {center.weight:g}")
    return " + ".join(names)


def _parse_one(name: str, *settings: str) -> Objective:
    kinds = {kind.name: kind for kind in ALL}
    if name not in kinds:
        raise Error(
            f"there is no loss {name!r}; join some of {', '.join(kinds)} with +"
        )
    if kinds[name] is Center and settings:
        raise Error("center loss is set by --lambda, --alpha and --init")
    defaults = {field.name: field.default for field in fields(kinds[name])}
    values = {}
    for key, _, value in (setting.partition("=") for setting in settings):
        if key not in defaults:
            raise Error(f"{name} has no setting {key!r}; it has {', '.join(defaults)}")
        is_flag = isinstance(defaults[key], bool)
        try:
            values[key] = _TRUTH[value] if is_flag else float(value)
            if not 0 <= values[key] < math.inf:
                raise ValueError
        except (KeyError, ValueError):
            allowed = "true or false" if is_flag else "a number, 0 or more"
            raise Error(f"{name}'s {key} is {value!r}; it must be {allowed}") from None
    return kinds[name](**values)
