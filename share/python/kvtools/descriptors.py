"""Descriptors, the JSON objects of kv-descriptor(5), as dicts."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from . import _c
from ._c import Path, Pointer, Struct, ffi, lib
from .errors import InvalidError

Descriptor: TypeAlias = dict[str, Any]


def _to_c(name: str, descriptor: Mapping[str, Any]) -> Pointer:
    """The result is freed when it is collected."""
    try:
        encoded = json.dumps(dict(descriptor)).encode()
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{name} must be a dict of JSON's values: {error}") from None
    parsed = _c.result("kv_descriptor *", lib.kv_descriptor_parse, encoded, len(encoded))
    return ffi.gc(parsed, lib.kv_descriptor_free)


def _take(pointer: Pointer) -> Descriptor:
    """Frees the pointer."""
    with ffi.gc(pointer, lib.kv_descriptor_free):
        formatted = _c.result("char *", lib.kv_descriptor_format, pointer)
    with ffi.gc(formatted, lib.free):
        descriptor: Descriptor = json.loads(ffi.string(formatted))
    return descriptor


def _ask(call: Callable[..., int], *arguments: object) -> Descriptor:
    """The descriptor that a call leaves in its last argument."""
    return _take(_c.result("kv_descriptor *", call, *arguments))


def describe_file(path: Path, *, timeout: float | None = None) -> Descriptor:
    """Reads and checks all of an exchange file or an archive."""
    return _ask(lib.kv_file_describe, _c.text("path", path), Struct("kv_file_options", timeout=timeout))


def describe_system() -> Descriptor:
    """The build, the GPUs and the usable transports. It starts the CUDA driver, so fork first."""
    return _ask(lib.kv_system_describe)


def version() -> str:
    """That of libkv."""
    return _c.from_text(lib.kv_version())
