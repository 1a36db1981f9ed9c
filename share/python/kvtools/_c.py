"""Python's values as libkv's arguments, and back. A value that does not fit is refused by name."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from ._libkv import ffi, lib
from .errors import InvalidError, _check

__all__ = ["NULL", "check", "ffi", "lib"]

Pointer: TypeAlias = Any  # cffi's objects have no static types
Path: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")

NULL = ffi.NULL
check = _check


def text(name: str, value: Path | None) -> Pointer:
    """A C string. None is NULL."""
    if value is None:
        return NULL
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise InvalidError(f"{name} is {value!r}, and must be a string") from None
    if b"\0" in encoded:
        raise InvalidError(f"{name} has a NUL character")
    return ffi.new("char[]", encoded)


def from_text(pointer: Pointer) -> str:
    return os.fsdecode(ffi.string(pointer))


def unsigned(name: str, value: int, bits: int = 64) -> int:
    try:
        if 0 <= value.__index__() < 1 << bits:
            return value.__index__()
    except (AttributeError, TypeError):
        pass
    raise InvalidError(f"{name} is {value!r}, and must be an integer from 0 to 2^{bits} - 1")


def array(name: str, element: str, values: Iterable[Any] | None, count: int | None = None) -> Pointer:
    """A C array, of exactly `count` numbers if that is given. None is NULL."""
    if values is None:
        return NULL
    try:
        made = ffi.new(f"{element}[]", values.tolist() if hasattr(values, "tolist") else list(values))
    except (TypeError, OverflowError) as error:
        raise InvalidError(f"{name} must be a list of {element}: {error}") from None
    if count is not None and len(made) != count:
        raise InvalidError(f"{name} has {len(made)} values, and needs {count}")
    return made


def texts(name: str, values: Iterable[str]) -> list[Pointer]:
    """cffi takes the list as an array of strings."""
    if isinstance(values, str):
        raise InvalidError(f"{name} is one string, and must be a list of them")
    return [text(name, value) for value in values]


def choice(name: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise InvalidError(f"{name} is {value!r}, and must be one of {', '.join(choices)}")
    return choices[value]


def flags(**switches: bool) -> int:
    """Each keyword is the name of a flag, in lower case and without KV_."""
    return sum(getattr(lib, f"KV_{name.upper()}") for name, is_on in switches.items() if is_on)


def sized(kind: str) -> Pointer:
    """A zeroed struct that has its size."""
    made = ffi.new(f"{kind} *")
    made.size = ffi.sizeof(made[0])
    return made


class Struct:
    """An options struct, which keeps all that it points to. None leaves a field at its default."""

    def __init__(self, kind: str, /, **fields: object) -> None:
        self.pointer = sized(kind)
        self._kept: list[object] = []
        for name, value in fields.items():
            if value is not None:
                self._set(name, value)

    def _set(self, name: str, value: Any) -> None:
        if name == "size" or not hasattr(self.pointer, name):
            raise TypeError(f"there is no option {name!r}")
        field = getattr(self.pointer, name)
        kind = ffi.typeof(field).cname if isinstance(field, ffi.CData) else "number"
        self._kept.append(value)
        if isinstance(value, Struct):
            value = value.pointer
        elif kind == "char *":
            value = self.keep(text(name, value))
        elif kind == "struct kv_numbers":
            values = self.keep(array(name, "uint32_t", value if isinstance(value, Iterable) else [value]))
            value = (values, len(values))
        try:
            setattr(self.pointer, name, value)
        except (TypeError, OverflowError, IndexError, KeyError) as error:
            raise InvalidError(f"{name} cannot be {value!r}: {error}") from None

    def keep(self, pointer: Pointer) -> Pointer:
        self._kept.append(pointer)
        return pointer


def result(kind: str, call: Callable[..., int], *arguments: object) -> Any:
    """What a call leaves in its last argument. A Struct among the others lasts until it returns."""
    out = ffi.new(f"{kind} *")
    run(call, *arguments, out)
    return out[0]


def run(call: Callable[..., int], *arguments: object) -> None:
    check(call(*(given.pointer if isinstance(given, Struct) else given for given in arguments)))


def filled(kind: str, call: Callable[..., int], *arguments: object) -> Pointer:
    """The struct that a call fills in through its last argument."""
    out = sized(kind)
    run(call, *arguments, out)
    return out


def record(kind: type[T], struct: Pointer, **others: object) -> T:
    """A dataclass with the struct's fields of the same names."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    values = {field.name: getattr(struct, field.name) for field in fields if field.name not in others}
    switches = {name: bool(value) for name, value in values.items() if name.startswith("is_")}
    return kind(**values | switches | others)
