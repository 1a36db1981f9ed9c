"""LoRA adapters as users have them, and the base model against which they are read. See kv-adapter(5)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _c, descriptors
from ._c import Path, Pointer, Struct, ffi, lib
from ._handle import Handle, use
from .descriptors import Descriptor
from .errors import InvalidError
from .layout import Layout, Model, _model_path, _pointer_of
from .tensors import FLOATS, KV_DTYPES, Dtype, Tensor, TensorLike, borrow_on, dtype_code

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SPLITS = {"none": lib.KV_SPLIT_NONE, "out": lib.KV_SPLIT_OUT, "in": lib.KV_SPLIT_IN}


@functools.cache
def _module_code(module: str) -> int:
    return int(_c.result("kv_module", lib.kv_module_parse, _c.text("module", module)))


@dataclass(frozen=True)
class ModuleShape:
    """A linear layer of the whole model, as in kv_module_shape. Each part is (length, heads)."""

    module: str  # such as "attn_q"
    in_features: int
    out_features: int
    first_layer: int = 0
    layers: int = 0  # default: all from the first on
    experts: int = 1
    split: Literal["none", "out", "in"] = "none"
    parts: tuple[tuple[int, int], ...] = ()
    groups: int = 1

    def _struct(self) -> Struct:
        fields = dict(
            vars(self), module=_module_code(self.module), split=_c.choice("split", self.split, _SPLITS)
        )
        fields["in"], fields["out"] = fields.pop("in_features"), fields.pop("out_features")
        return Struct("kv_module_shape", **fields)


@dataclass(frozen=True)
class ModuleInfo:
    """What one rank has of a module. After the split "in", the ranks' outputs are to be added up."""

    in_features: int
    out_features: int
    experts: int
    split: str


class LoraModel(Handle):
    def __init__(
        self,
        layout: Layout,
        model: Model | None = None,
        *,
        shapes: Iterable[ModuleShape] = (),
        modules: str | None = None,
        dtype: Dtype | None = None,
        max_rank: int | None = None,
        optimal_rank: int | None = None,
    ) -> None:
        """The linear layers are those of `model`, or `shapes`. See kv_lora_model_options."""
        _pointer_of("layout", layout)
        listed = _array_of("kv_module_shape", [shape._struct() for shape in shapes])
        with _model_path(model) as path:
            options = Struct(
                "kv_lora_model_options",
                model=path,
                shapes=listed if len(listed) else None,
                shape_count=len(listed),
                modules=modules,
                dtype=dtype_code("dtype", dtype),
                max_rank=max_rank,
                optimal_rank=optimal_rank,
            )
            self._hold(layout, lambda split: (lib.kv_lora_model_create, split._pointer, options))

    @classmethod
    def from_descriptor(cls, descriptor: Mapping[str, Any]) -> LoraModel:
        """From that of a pool that has an adapter cache."""

        def call_for(split: Layout) -> tuple[Any, ...]:
            parts = {"kv": 1, "cache": split.describe()["cache"], "lora": descriptor.get("lora")}
            present = {name: part for name, part in parts.items() if part is not None}
            return lib.kv_lora_model_from_descriptor, descriptors._to_c("descriptor", present)

        model = cls.__new__(cls)
        model._hold(Layout.from_descriptor(descriptor), call_for)
        return model

    def _hold(self, layout: Layout, call_for: Callable[[Layout], tuple[Any, ...]]) -> None:
        """A twin on one rank tells the whole modules' shapes, against which tensors are checked."""
        self._create("kv_lora_model", call_for(layout), lib.kv_lora_model_free)
        cache = {name: part for name, part in layout.describe()["cache"].items() if name != "parallel"}
        unsplit = Layout.from_descriptor({"kv": 1, "cache": cache})
        self._unsplit = ffi.gc(_c.result("kv_lora_model *", *call_for(unsplit)), lib.kv_lora_model_free)

    def module(self, layer: int, module: str, *, rank: int | None = None) -> ModuleInfo:
        """A rank's share, or by default the whole. NotFoundError if the layer has no such module there."""
        where = (_c.unsigned("rank", rank or 0, 32), _c.unsigned("layer", layer, 32), _module_code(module))
        with self._use as model:
            asked = self._unsplit if rank is None else model
            info = _c.filled("kv_module_info", lib.kv_lora_model_get_module, asked, *where)
        split = next(name for name, code in _SPLITS.items() if code == info.split)
        return ModuleInfo(getattr(info, "in"), info.out, info.experts, split)


def _array_of(kind: str, structs: list[Struct]) -> Pointer:
    return ffi.new(f"{kind}[]", [struct.pointer[0] for struct in structs])


class AdapterOptions(TypedDict, total=False):
    """As in kv_adapter_options."""

    skip: str
    hash: Literal["xxh3-128", "sha256"]
    threads: int
    timeout: float


@dataclass(frozen=True)
class AdapterModule:
    """Adds scale * b @ a to one weight. The tensors are whole, contiguous and in host memory."""

    layer: int
    module: str
    a: TensorLike  # [rank, in], after an axis of experts if there are any
    b: TensorLike  # [out, rank], likewise
    scale: float = 1.0
    magnitudes: TensorLike | None = None  # DoRA's: [out], likewise

    def _struct(self, model: LoraModel, name: str) -> tuple[Struct, list[Tensor]]:
        """The struct, and the tensors that it points to."""
        if self.scale == 0:
            raise InvalidError(f"{name}.scale is 0; leave the module out")
        info = model.module(self.layer, self.module)
        experts = (info.experts,) if info.experts > 1 else ()

        def take(field: str, shape: tuple[int | str, ...], dtypes: tuple[str, ...]) -> Tensor:
            tensor = borrow_on(None, f"{name}.{field}", getattr(self, field))
            return tensor.check(experts + shape, dtypes, compact_axes=len(experts + shape))

        a = take("a", ("rank", info.in_features), FLOATS)
        rank, dtype = a.geometry.shape[-2], a.geometry.dtype
        tensors = {"a": a, "b": take("b", (info.out_features, rank), (dtype,))}
        if self.magnitudes is not None:
            tensors["magnitudes"] = take("magnitudes", (info.out_features,), (dtype,))
        struct = Struct(
            "kv_adapter_module",
            layer=self.layer,
            module=_module_code(self.module),
            rank=rank,
            dtype=KV_DTYPES[dtype],
            scale=self.scale,
            **{field: tensor.pointer for field, tensor in tensors.items()},
        )
        return struct, list(tensors.values())


class Adapter(Handle):
    def __init__(self, model: LoraModel, path: Path, **options: Unpack[AdapterOptions]) -> None:
        """Reads and checks a folder of PEFT's or TensorRT-LLM's, or an archive of one."""
        with use("model", model, LoraModel) as base:
            arguments = (base, _c.text("path", path), Struct("kv_adapter_options", **options))
            self._create("kv_adapter", (lib.kv_adapter_open, *arguments), lib.kv_adapter_free, model)

    @classmethod
    def from_modules(
        cls, model: LoraModel, modules: Iterable[AdapterModule], **options: Unpack[AdapterOptions]
    ) -> Adapter:
        """Copies the values."""
        adapter = cls.__new__(cls)
        with use("model", model, LoraModel) as base:
            parts = [module._struct(model, f"modules[{i}]") for i, module in enumerate(modules)]
            listed = _array_of("kv_adapter_module", [struct for struct, _ in parts])
            arguments = (base, listed, len(listed), Struct("kv_adapter_options", **options))
            adapter._create("kv_adapter", (lib.kv_adapter_create, *arguments), lib.kv_adapter_free, model)
        return adapter

    @property
    def hash(self) -> str:
        """What a sequence's `adapter` takes."""
        with self._use as adapter:
            return _c.from_text(lib.kv_adapter_hash(adapter))

    def describe(self) -> Descriptor:
        with self._use as adapter:
            return descriptors._ask(lib.kv_adapter_describe, adapter)

    def count_pages(self, rank: int = 0) -> int:
        with self._use as adapter:
            return int(
                _c.result("uint64_t", lib.kv_adapter_count_pages, adapter, _c.unsigned("rank", rank, 32))
            )
