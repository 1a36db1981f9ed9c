"""One attention layer's cache, which vLLM shows as [blocks, heads, a block's tokens, keys then values]."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheGroup

# Those whose source shows that each value is where the tensor's strides say. Any other may repack a block.
PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Storage:
    backend: str
    dtype: str
    block: int  # the tokens in one of the tensor's blocks
    parts: int  # how many of those make one of the scheduler's
    is_plain: bool


def _processor() -> str:
    """A CPU's back ends pack for its instructions."""
    amx = "+AMX" if torch.cpu._is_amx_tile_supported() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"


class AttentionCache:
    def __init__(self, config: VllmConfig, name: str, group: KVCacheGroup, tensor: torch.Tensor) -> None:
        self._config, self._name, self._tensor = config, name, tensor
        self._spec = spec = group.kv_cache_specs[name]
        self._module = config.compilation_config.static_forward_context[name]
        backend = self._module.get_attn_backend().get_name()
        if tensor.dim() != 4 or spec.tokens_per_state != 1 or group.block_size % tensor.shape[2]:
            raise UnsupportedError(
                f"kv-tools does not take {name}, of which {backend} keeps no row for each token"
            )

        quantised = getattr(self._module, "kv_cache_dtype", None) or str(tensor.dtype)
        dtype = FLOATS.get(tensor.dtype) or {"fp8": "fp8_e4m3"}.get(quantised, quantised)
        if backend == "TRITON_ATTN" and dtype == "fp8_e5m2":
            dtype = "fp8_e4m3"  # it takes either name, and its kernels know only this one
        is_plain = (
            backend in PLAIN_BACKENDS
            and type(spec) in (AttentionSpec, MLAAttentionSpec)
            and spec.kv_quant_mode == (KVQuantMode.FP8_PER_TENSOR if dtype in FP8 else KVQuantMode.NONE)
            and (dtype in FP8 or tensor.dtype in FLOATS)
            and (tensor.shape[1], tensor.shape[3]) == (spec.num_kv_heads, spec.head_size + spec.head_size_v)
        )
        if not is_plain and tensor.is_cpu:
            backend += f" for {_processor()}"
        self.storage = Storage(backend, dtype, tensor.shape[2], group.block_size // tensor.shape[2], is_plain)

    def as_bytes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The layer's geometry and arrays, for a rank's bytes to reach the same rank of the other side."""
        if self._tensor.shape[3] * self._tensor.element_size() % 2:
            raise UnsupportedError(
                f"kv-tools does not take {self._name}, whose rows have an odd number of bytes"
            )
        rows = self._tensor.transpose(1, 2).view(torch.bfloat16)
        heads = rows.shape[2] * self._config.parallel_config.tensor_parallel_size
        return {"kv_heads": heads, "head_dim": rows.shape[3], "value_dim": 0}, {"key": rows}

    def as_values(self, block: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The layer's geometry and arrays, in blocks of that many tokens."""
        spec, is_fp8 = self._spec, self.storage.dtype in FP8
        rows = self._split_blocks(block)
        rows = rows.view(FP8[self.storage.dtype]) if is_fp8 else rows
        arrays = {"key": rows[..., : spec.head_size]}
        if spec.head_size_v:
            arrays["value"] = rows[..., spec.head_size :]
        for role in list(arrays) if is_fp8 else ():
            arrays[f"{role}_scale"] = getattr(self._module, f"_{role[0]}_scale").detach()
        if isinstance(spec, MLAAttentionSpec):
            return {"kind": "mla", "head_dim": spec.head_size, "value_dim": spec.head_size_v}, arrays
        return {
            "kv_heads": self._count_heads(),
            "head_dim": spec.head_size,
            "value_dim": spec.head_size_v,
        }, arrays

    def _split_blocks(self, block: int) -> torch.Tensor:
        rows = self._tensor.transpose(1, 2)
        if rows.shape[1] != block and rows.stride(0) != rows.shape[1] * rows.stride(1):
            raise UnsupportedError(
                f"{self._name} has blocks of {rows.shape[1]} tokens and others have smaller ones, which "
                "kv-tools takes only unpadded, with VLLM_KV_CACHE_LAYOUT=LBNHC"
            )
        return rows if rows.shape[1] == block else rows.view(-1, block, *rows.shape[2:])

    def _count_heads(self) -> int:
        """Where ranks have one head each, some may have the same. Counting too many never mixes any up."""
        tp = self._config.parallel_config.tensor_parallel_size
        drafter = getattr(self._config.speculative_config, "draft_model_config", None)
        most = max(model.get_total_num_kv_heads() for model in (self._config.model_config, drafter) if model)
        return int(min(tp, most) if self._spec.num_kv_heads == 1 else tp * self._spec.num_kv_heads)
