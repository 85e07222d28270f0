"""Makes pickling and copying Caffe's objects an error; pybind11 would abort."""

import copyreg
from typing import Any

from caffe import _caffe


def _reduce(self: Any) -> tuple[Any, ...]:
    if hasattr(self, "__setstate__"):  # A subclass that knows how.
        return vars(copyreg)["__newobj__"], (type(self),), self.__getstate__()
    raise TypeError(
        f"A caffe {type(self).__name__} cannot be pickled or copied. Build another "
        "from the prototxt, and pass the weights with save and copy_from, or as arrays."
    )


for _class in vars(_caffe).values():
    if type(_class) is type(_caffe.Net):
        _class.__reduce__ = _reduce  # type: ignore[method-assign]
