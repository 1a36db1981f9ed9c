"""Takes other libraries' tensors by DLPack, without a copy, and checks what C cannot see."""

import functools
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from . import _c, _dlpack
from ._c import NULL, Pointer, ffi, lib
from .errors import InvalidError

if TYPE_CHECKING:
    from ._dlpack import Form, Opened

Dtype: TypeAlias = Literal["f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "int8"]


class TensorLike(Protocol):
    """Anything that exports DLPack, such as an array of PyTorch, NumPy, JAX or CuPy. A capsule does too."""

    def __dlpack__(self) -> Any: ...


class _HasCudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _SpeaksCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


# A CUstream, or an object that has one. None and 0 are the legacy default stream.
Stream: TypeAlias = int | _HasCudaStream | _SpeaksCudaStream | None

# DLPack's code, bits and lanes.
ELEMENTS = {
    "f32": (2, 32, 1),
    "f16": (2, 16, 1),
    "bf16": (4, 16, 1),
    "fp8_e4m3": (10, 8, 1),
    "fp8_e5m2": (12, 8, 1),
    "int8": (0, 8, 1),
    "uint8": (1, 8, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
}
KV_DTYPES: dict[str, int] = {
    _c.from_text(lib.kv_dtype_name(value)): value
    for value in sorted(ffi.typeof("kv_dtype").elements)
    if lib.kv_dtype_name(value)
}
FLOATS = ("f32", "f16", "bf16")

DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED = 1, 2, 3, 13
DL_READ_ONLY, DL_IS_COPIED = 1, 2
DL_LEGACY_DEFAULT_STREAM = 1

_ELEMENT_NAMES = {element: name for name, element in ELEMENTS.items()}
_ELEMENT_KINDS = {0: "int", 1: "uint", 2: "f", 5: "complex", 6: "bool"}


def dtype_code(name: str, dtype: Dtype | None) -> int | None:
    return None if dtype is None else _c.choice(name, dtype, KV_DTYPES)


def stream_number(stream: Stream) -> int:
    if stream is None:
        return 0
    if hasattr(stream, "cuda_stream"):
        return _c.unsigned("stream", stream.cuda_stream)
    return _c.unsigned(
        "stream", stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    )


def stream_pointer(stream: Stream) -> Pointer:
    return NULL if stream is None else ffi.cast("void *", stream_number(stream))


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and never negative; 0 for an axis of length 1
    dtype: str  # a key of ELEMENTS, or words for any other
    width: int  # the bytes of a value
    gpu: int | None
    is_writable: bool
    span: int  # the bytes from the first value to the end of the last
    is_apart: bool  # no two values share an address
    compact_axes: int  # how many of the last axes are without gaps, in order


class Tensor(NamedTuple):
    """Borrowed memory, which lasts as long as this does."""

    name: str  # of the argument
    address: int
    geometry: Geometry
    keeper: object

    @property
    def pointer(self) -> Pointer:
        return ffi.cast("void *", self.address)

    def check(
        self,
        shape: tuple[int | str, ...],
        dtypes: Collection[str],
        *,
        compact_axes: int = 1,
        is_written: bool = False,
    ) -> "Tensor":
        """A word in `shape` names an axis of any length."""
        fault = _find_fault(self.geometry, shape, tuple(dtypes), compact_axes, is_written)
        if fault:
            raise InvalidError(f"{self.name} {fault}")
        return self

    def check_apart_from(self, *others: "Tensor | None") -> None:
        for other in others:
            if other is not None and _overlap(self, other):
                raise InvalidError(f"{self.name} overlaps {other.name}")


@functools.lru_cache(maxsize=1024)
def _find_fault(
    found: Geometry,
    shape: tuple[int | str, ...],
    dtypes: tuple[str, ...],
    compact_axes: int,
    is_written: bool,
) -> str:
    if found.dtype not in dtypes:
        return f"has the dtype {found.dtype}, and needs {' or '.join(dtypes)}"
    if len(shape) != len(found.shape) or any(
        isinstance(wanted, int) and wanted != length
        for wanted, length in zip(shape, found.shape, strict=True)
    ):
        return f"has the shape {list(found.shape)}, and needs [{', '.join(map(str, shape))}]"
    if is_written and not found.is_writable:
        return "is read-only, or was exported as a copy, and this call writes it"
    strides = [stride // found.width for stride in found.strides]
    if found.compact_axes < compact_axes:
        axes = "axis" if compact_axes == 1 else f"{compact_axes} axes"
        return f"has the strides {strides}, and its last {axes} must be contiguous"
    if not found.is_apart:
        return f"has the strides {strides}, by which its values overlap"
    return ""


def _steps(geometry: Geometry) -> list[tuple[int, int]]:
    """The stride and length of each axis that leads anywhere, innermost first."""
    return sorted(axis for axis in zip(geometry.strides, geometry.shape, strict=True) if axis[1] > 1)


def _span(steps: list[tuple[int, int]], width: int) -> int:
    return width + sum(stride * (length - 1) for stride, length in steps)


def _overlap(a: Tensor, b: Tensor) -> bool:
    offset = b.address - a.address
    if offset >= a.geometry.span or -offset >= b.geometry.span or not a.geometry.span or not b.geometry.span:
        return False
    return _interleavings_meet(a.geometry, b.geometry, offset)


@functools.lru_cache(maxsize=256)
def _interleavings_meet(a: Geometry, b: Geometry, offset: int) -> bool:
    """Tells slices of one array apart, such as Q, K and V. In doubt, it says that they meet."""

    def meet(first: list[tuple[int, int]], second: list[tuple[int, int]], distance: int) -> bool:
        if distance >= _span(first, a.width) or -distance >= _span(second, b.width):
            return False
        period = max((stride for stride, _ in first + second), default=0)
        first, second = ([step for step in steps if step[0] != period] for steps in (first, second))
        if max(_span(first, a.width), _span(second, b.width)) > period:
            return True
        return meet(first, second, distance % period) or meet(first, second, distance % period - period)

    return meet(_steps(a), _steps(b), offset)


def _count_compact_axes(shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> int:
    for count, (length, stride) in enumerate(zip(reversed(shape), reversed(strides), strict=True)):
        if length > 1 and stride != width:
            return count
        width *= length
    return len(shape)


@functools.lru_cache(maxsize=1024)
def _measure(form: "Form") -> Geometry:
    shape, steps, element, device_type, device_id, flags = form
    if device_type not in (DL_CPU, DL_CUDA_HOST, DL_CUDA, DL_CUDA_MANAGED):
        raise BufferError(f"it is on a device of DLPack's type {device_type}, which is neither cpu nor cuda")
    code, bits, lanes = element
    dtype = _ELEMENT_NAMES.get(element) or f"{_ELEMENT_KINDS.get(code, f'of code {code} and bits ')}{bits}"
    width = max(bits * lanes // 8, 1)
    if steps is None or 0 in shape:
        steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(step * width if length > 1 else 0 for length, step in zip(shape, steps, strict=True))
    if min(shape + strides, default=0) < 0:
        raise BufferError(f"it has the shape {list(shape)} and the strides {list(steps)}, some negative")

    axes = sorted(axis for axis in zip(strides, shape, strict=True) if axis[1] > 1)
    return Geometry(
        shape,
        strides,
        dtype if lanes == 1 else f"{dtype} in {lanes} lanes",
        width,
        gpu=device_id if device_type in (DL_CUDA, DL_CUDA_MANAGED) else None,
        is_writable=not flags & (DL_READ_ONLY | DL_IS_COPIED),
        span=0 if 0 in shape else _span(axes, width),
        is_apart=0 in shape or all(step[0] >= _span(axes[:i], width) for i, step in enumerate(axes)),
        compact_axes=len(shape) if 0 in shape else _count_compact_axes(shape, strides, width),
    )


def _open(value: Any, stream: Stream) -> "Opened":
    # The table is many times quicker, but it orders no stream, and overlooks what PyTorch only notes lazily.
    if hasattr(value, "is_neg") and value.is_neg():
        raise BufferError("its negation is pending; call resolve_neg()")
    table = getattr(type(value), "__dlpack_c_exchange_api__", None)
    if table is not None and not getattr(value, "requires_grad", False):
        opened = _dlpack.exchange(table, value)
        if opened is not None and opened[2][3] == DL_CPU:
            return opened
    if not hasattr(value, "__dlpack__"):
        if type(value).__name__ != "PyCapsule":
            raise BufferError(f"it is a {type(value).__name__}, which has no __dlpack__")
        return _dlpack.consume(value)

    ordering = {}
    if value.__dlpack_device__()[0] in (DL_CUDA, DL_CUDA_MANAGED):
        ordering["stream"] = stream_number(stream) or DL_LEGACY_DEFAULT_STREAM
    try:
        capsule = value.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:
        capsule = value.__dlpack__(**ordering)
    return _dlpack.consume(capsule)


def borrow(name: str, value: TensorLike, stream: Stream = None) -> Tensor:
    """A tensor on any device. On a GPU, its library orders `stream` after the work that writes it."""
    try:
        keeper, address, form = _open(value, stream)
        geometry = _measure(form)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise InvalidError(f"{name} cannot be taken as a tensor: {error}") from error
    if not address:
        if geometry.span:
            raise InvalidError(f"{name} has no memory")
        address = geometry.width  # to libkv, NULL is a missing array, and not an empty one
    if address % geometry.width:
        raise InvalidError(f"{name} is at {address:#x}, which is not aligned to its {geometry.dtype} values")
    return Tensor(name, address, geometry, keeper)


def borrow_on(gpu: int | None, name: str, value: TensorLike, stream: Stream = None) -> Tensor:
    """A tensor that must be on that GPU, or for None in host memory."""
    tensor = borrow(name, value, stream)
    if tensor.geometry.gpu != gpu:
        found, needed = device_name(tensor.geometry.gpu), device_name(gpu)
        raise InvalidError(f"{name} is on the device {found}, and must be on {needed}")
    return tensor


def operand(tensor: Tensor) -> tuple[object, ...]:
    """The fields of a kv_operand, from a checked tensor of [tokens, heads, dim] or [tokens, dim]."""
    shape, strides, dtype = tensor.geometry[:3]
    heads, head_stride = (shape[1], strides[1]) if len(shape) == 3 else (1, 0)
    return (tensor.pointer, KV_DTYPES[dtype], shape[0], heads, shape[-1], strides[0], head_stride)
