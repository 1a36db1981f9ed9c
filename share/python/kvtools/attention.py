"""Attention for the queries of an open pass, over the pages as they lie. See kv-attention(3)."""

from collections.abc import Callable, Iterable
from typing import Literal

from . import _c
from ._c import Struct, check, ffi, lib
from ._handle import Handle, use, use_if_given
from .errors import InvalidError
from .pool import Pool
from .step import Step
from .tensors import FLOATS, Stream, Tensor, TensorLike, borrow_on, operand, stream_pointer

_AXES = ("tokens", "heads", "dim")
_SCALINGS = {
    "default": lib.KV_ROPE_PLAIN,
    "linear": lib.KV_ROPE_LINEAR,
    "llama3": lib.KV_ROPE_LLAMA3,
    "yarn": lib.KV_ROPE_YARN,
    "longrope": lib.KV_ROPE_LONGROPE,
}


class Rope(Handle):
    """Rotates `dim` values of each head, from `first` on. Any steps and layers of the pool may share it."""

    def __init__(
        self,
        pool: Pool,
        dim: int,
        *,
        first: int = 0,
        theta: float | None = None,
        interleaved: bool = False,
        scaling: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default",
        factor: float | None = None,
        original_length: int | None = None,
        attention_factor: float | None = None,
        low_freq_factor: float | None = None,
        high_freq_factor: float | None = None,
        beta_fast: float | None = None,
        beta_slow: float | None = None,
        mscale: float | None = None,
        mscale_all_dim: float | None = None,
        truncate: bool = True,
        short_factor: Iterable[float] | None = None,
        long_factor: Iterable[float] | None = None,
    ) -> None:
        """From `factor` on, the keywords are those of a Hugging Face config's rope_parameters."""
        fields = dict(locals())
        del fields["self"], fields["pool"], fields["interleaved"], fields["truncate"]
        pairs = _c.unsigned("dim", dim) // 2
        fields.update(
            flags=_c.flags(rope_interleaved=interleaved, rope_untruncated=not truncate),
            scaling=_c.choice("scaling", scaling, _SCALINGS),
            short_factor=_c.array("short_factor", "double", short_factor, pairs),
            long_factor=_c.array("long_factor", "double", long_factor, pairs),
        )
        options = Struct("kv_rope_options", **fields)
        with use("pool", pool, Pool) as owner:
            self._create("kv_rope", (lib.kv_rope_create, owner, options), lib.kv_rope_destroy, pool)


def _borrow_lse(
    gpu: int | None, name: str, lse: TensorLike, of: Tensor, stream: Stream, is_written: bool
) -> Tensor:
    tensor = borrow_on(gpu, name, lse, stream)
    return tensor.check(of.geometry.shape[:2], ("f32",), compact_axes=2, is_written=is_written)


class Attention:
    """One layer's attention in the passes of a Step that was made with attention=True.

    Operands are [tokens, heads, dim] in f32, f16 or bf16, with at least the pass's tokens. `output` may be
    `queries` itself. `lse` is [tokens, query heads] in f32, and takes each query's log-sum-exp.
    """

    def __init__(
        self,
        step: Step,
        layer: int,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
        sink_logits: TensorLike | None = None,
        rope: Rope | None = None,
        lse_base_2: bool = False,
        follow_indirection: bool = False,
    ) -> None:
        if scale == 0:
            raise InvalidError("scale is 0; leave it out for 1 / sqrt(dim)")
        self._use_step = use("step", step, Step)
        self._use_rope = use_if_given("rope", rope, Rope)
        self._step, self._rope, self._sink_logits = step, rope, sink_logits
        self._layer = _c.unsigned("layer", layer, 32)
        flags = _c.flags(lse_base_2=lse_base_2, follow_indirection=follow_indirection)
        self._settings = Struct("kv_attention", flags=flags, scale=scale, soft_cap=soft_cap).pointer

    def fused(
        self,
        queries: TensorLike,
        keys: TensorLike,
        values: TensorLike | None,
        output: TensorLike,
        *,
        lse: TensorLike | None = None,
        stream: Stream = None,
    ) -> None:
        """Appends the keys and values to the layer, and then does as pages(). MLA has no values."""
        self._attend(lib.kv_attend_fused, queries, keys, values, output, lse, stream)

    def chunk(
        self,
        queries: TensorLike,
        keys: TensorLike,
        values: TensorLike | None,
        output: TensorLike,
        *,
        lse: TensorLike | None = None,
        stream: Stream = None,
    ) -> None:
        """Over the pass's tokens alone, which may have any shape and are not stored."""
        self._attend(lib.kv_attend_chunk, queries, keys, values, output, lse, stream)

    def pages(
        self, queries: TensorLike, output: TensorLike, *, lse: TensorLike | None = None, stream: Stream = None
    ) -> None:
        """Over the earlier tokens and the pass's, which must have been appended."""
        self._attend(lib.kv_attend_pages, queries, None, None, output, lse, stream)

    def past(
        self, queries: TensorLike, output: TensorLike, *, lse: TensorLike | None = None, stream: Stream = None
    ) -> None:
        """Over the earlier tokens alone."""
        self._attend(lib.kv_attend_past, queries, None, None, output, lse, stream)

    def encoder(
        self, queries: TensorLike, output: TensorLike, *, lse: TensorLike | None = None, stream: Stream = None
    ) -> None:
        """Over the layer's cross-attention cache."""
        self._attend(lib.kv_attend_encoder, queries, None, None, output, lse, stream)

    def _attend(
        self,
        attend: Callable[..., int],
        queries: TensorLike,
        keys: TensorLike | None,
        values: TensorLike | None,
        output: TensorLike,
        lse: TensorLike | None,
        stream: Stream,
    ) -> None:
        gpu, stream = self._step.pool.gpu, self._step._stream_or_own(stream)
        call = ffi.new("kv_attention *", self._settings[0])
        asked = borrow_on(gpu, "queries", queries, stream).check(_AXES, FLOATS)
        written = borrow_on(gpu, "output", output, stream).check(_AXES, FLOATS, is_written=True)
        call.queries, call.output = operand(asked), operand(written)
        inputs = []
        if keys is not None:
            inputs.append(borrow_on(gpu, "keys", keys, stream).check(_AXES, FLOATS))
            call.keys = operand(inputs[-1])
        if values is not None:
            inputs.append(borrow_on(gpu, "values", values, stream).check(_AXES, FLOATS))
            call.values = operand(inputs[-1])
        if self._sink_logits is not None:
            sinks = borrow_on(gpu, "sink_logits", self._sink_logits, stream)
            inputs.append(sinks.check(asked.geometry.shape[1:2], ("f32",)))
            call.sink_logits = sinks.pointer
        if lse is not None:
            sums = _borrow_lse(gpu, "lse", lse, asked, stream, is_written=True)
            sums.check_apart_from(asked, written, *inputs)
            call.lse = sums.pointer
        is_in_place = written.address == asked.address and written.geometry[:3] == asked.geometry[:3]
        written.check_apart_from(None if is_in_place else asked, *inputs)
        with self._use_step as step, self._use_rope as call.rope:
            check(attend(step, self._layer, call, stream_pointer(stream)))


def merge_attention(
    pool: Pool,
    output: TensorLike,
    lse: TensorLike,
    other: TensorLike,
    other_lse: TensorLike,
    *,
    lse_base_2: bool = False,
    stream: Stream = None,
) -> None:
    """Turns `output` and `lse` into the result over their own keys and those of `other`."""
    with use("pool", pool, Pool) as owner:
        first = borrow_on(pool.gpu, "output", output, stream).check(_AXES, FLOATS, is_written=True)
        second = borrow_on(pool.gpu, "other", other, stream).check(first.geometry.shape, FLOATS)
        first_sums = _borrow_lse(pool.gpu, "lse", lse, first, stream, is_written=True)
        second_sums = _borrow_lse(pool.gpu, "other_lse", other_lse, first, stream, is_written=False)
        first.check_apart_from(second, first_sums, second_sums)
        first_sums.check_apart_from(second, second_sums)
        operands = ffi.new("kv_operand[]", [operand(first), operand(second)])
        parts = (operands, first_sums.pointer, operands + 1, second_sums.pointer)
        check(lib.kv_attention_merge(owner, *parts, _c.flags(lse_base_2=lse_base_2), stream_pointer(stream)))
