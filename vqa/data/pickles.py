"""Pickles of plain data, and NumPy files that may hold them. No file can run code."""

import math
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np


def load_pickle(file: IO[bytes]) -> Any:
    """Containers, numbers, text and numeric arrays. An array of objects becomes a flat list."""
    try:
        return _built(_PlainUnpickler(file, encoding="latin1").load())  # As Python 2 wrote them.
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"not a pickle of plain data: {error}") from error


def load_npy(path: Path) -> Any:
    """A numeric array, or the list of the objects in an array of objects."""
    formats = np.lib.format
    with path.open("rb") as file:
        old = formats.read_magic(file) == (1, 0)
        *_, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)
        if dtype.hasobject:
            return load_pickle(file)
    return np.array(np.load(path, mmap_mode="r"))  # Mapping checks the shape against the size.


# NumPy trusts the state that a pickle hands it, so these stand-ins take it instead.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufOUS]\d*", code):
            raise pickle.UnpicklingError(f"it holds values of the type {code}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        objects = dtype.dtype.hasobject
        self.value = list(data) if objects else _numbers(data, dtype, shape, "CF"[bool(fortran)])


def _numbers(data: Any, dtype: _Dtype, shape: Any, order: Any, *_: object) -> np.ndarray:
    content = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(content, dtype.dtype, math.prod(shape)).reshape(shape, order=order)


_ALLOWED = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # Bytes, in protocol 2.
    "builtins.bytes": lambda: b"",
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _numbers(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _numbers,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := f"{module.replace('numpy._core', 'numpy.core')}.{name}") not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        # A function of its own, as a pickle can set attributes on what it is given.
        return lambda *arguments: _ALLOWED[key](*arguments)  # type: ignore[operator]


def _built(value: Any, depth: int = 3) -> Any:
    """Unwrap the arrays, as deep as any supported file has them."""
    if isinstance(value, _Array):
        value = value.value
    if depth and isinstance(value, dict):
        return {key: _built(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [_built(item, depth - 1) for item in value]
    return value
