"""Forward passes, and their batch buffers. See kv-sequences(3)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypedDict

from . import _c
from ._c import NULL, Pointer, Struct, check, ffi, lib
from ._handle import Handle, use
from .errors import Error, InvalidError
from .pool import Pool
from .rows import DTYPE_NAMES, OtherRoles
from .tensors import ELEMENTS, Dtype, Stream, TensorLike, borrow_on, dtype_code, stream_pointer
from .views import View

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ELEMENT_NAMES = DTYPE_NAMES | {lib.KV_INT32: "int32", lib.KV_INT64: "int64"}
_PER_ENTRY = {
    "streams": "uint8_t",
    "beams": "uint32_t",
    "slots": "uint32_t",
    "prompt_lengths": "uint32_t",
    "drafts": "uint32_t",
    "wants_logits": "uint8_t",
    "mask_positions": "uint32_t",
    "joins": "uint8_t",
}
_FLAGS = (
    "attention",
    "block_offsets",
    "block_table",
    "csr_table",
    "glm_positions",
    "host_outputs",
    "own_kernels",
)
_PLAN_BYTES = ffi.sizeof("kv_step_plan")
_STATES_MOVED = 2  # its place in the buffer `counts`


class PlanOptions(TypedDict, total=False):
    """The arrays of kv_step_plan that have a value for each entry."""

    streams: Iterable[bool]
    beams: Iterable[int]
    slots: Iterable[int]
    prompt_lengths: Iterable[int]
    drafts: Iterable[int]
    wants_logits: Iterable[bool]
    mask_positions: Iterable[int]
    joins: Iterable[bool]


class Pass:
    """As a context manager, it ends the pass; or aborts it, if the block or the ending raises."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __enter__(self) -> Step:
        return self._step

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._step._is_open:
                self._step.end()
        finally:
            if self._step.is_open:
                with contextlib.suppress(Error):  # the first failure says more
                    self._step.abort()


class Step(Handle):
    """Made once, for the largest batch. A call that is given no stream uses that of the latest pass."""

    def __init__(
        self,
        pool: Pool,
        *,
        attention: bool = False,
        block_offsets: bool = False,
        block_table: bool = False,
        csr_table: bool = False,
        glm_positions: bool = False,
        host_outputs: bool = False,
        own_kernels: bool = False,
        requests: int | None = None,
        beams: int | None = None,
        drafts: int | None = None,
        tokens: int | None = None,
        window: int | None = None,
        encoder_tokens: int | None = None,
        slots: int | None = None,
        vocabulary: int | None = None,
        logits_dtype: Dtype | None = None,
        logits_rows: int | None = None,
        kept_steps: int | None = None,
    ) -> None:
        """The keywords are the flags and fields of kv_step_options."""
        given = dict(locals(), logits_dtype=dtype_code("logits_dtype", logits_dtype))
        del given["self"], given["pool"]
        flags = _c.flags(**{name: bool(given.pop(name)) for name in _FLAGS})
        options = Struct("kv_step_options", flags=flags, **given)
        with use("pool", pool, Pool) as owner:
            step = self._create(
                "kv_step", (lib.kv_step_create, owner, options), lib.kv_step_destroy, pool, exclusive=True
            )
        self.pool = pool
        self._is_open = False
        self._stream: Stream = None
        with self._use:
            counts = _c.filled("kv_buffer", lib.kv_step_find_buffer, step, b"counts")
        self._counts = ffi.cast("int32_t *", counts.host)

    @property
    def is_open(self) -> bool:
        """Whether a pass has begun, and not ended."""
        return self._is_open and not self.closed

    def _stream_or_own(self, stream: Stream) -> Stream:
        return self._stream if stream is None else stream

    def begin(
        self,
        ids: Iterable[str],
        lengths: Iterable[int],
        *,
        parents: Iterable[int] | None = None,
        contexts: int = 0,
        decoder_positions: TensorLike | None = None,
        stream: Stream = None,
        **per_entry: Unpack[PlanOptions],
    ) -> Pass:
        """Reserves `lengths` more tokens for the sequences, and fills the buffers. See kv_step_plan."""
        names = _c.texts("ids", ids)
        counts = _c.array("lengths", "uint32_t", lengths, len(names))
        arrays = {"ids": ffi.new("char *[]", names), "lengths": counts}
        for name, values in per_entry.items():
            element = _c.choice("a keyword", name, _PER_ENTRY)
            arrays[name] = _c.array(name, element, values, len(names))  # type: ignore[arg-type]
        contexts = _c.unsigned("contexts", contexts)
        if parents is not None:
            arrays["parents"] = _c.array("parents", "int32_t", parents, sum(counts))
        if decoder_positions is not None:
            positions = borrow_on(self.pool.gpu, "decoder_positions", decoder_positions, stream)
            arrays["decoder_positions"] = positions.check((sum(list(counts)[contexts:]),), ("int32",)).pointer
        plan = ffi.new(
            "kv_step_plan *", dict(arrays, size=_PLAN_BYTES, entries=len(names), contexts=contexts)
        )
        self._open(plan, stream)
        return Pass(self)

    def _open(self, plan: Pointer, stream: Stream) -> None:
        """The pass counts as open before the call, since Ctrl-C is raised as that returns."""
        queue = stream_pointer(stream)
        with self._use as step:
            before, self._is_open, self._stream = (self._is_open, self._stream), True, stream
            if status := lib.kv_step_begin(step, plan, queue):
                self._is_open, self._stream = before
                check(status)

    def _call(self, call: Callable[..., int], *arguments: object, stream: Stream) -> None:
        with self._use as step:
            check(call(step, *arguments, stream_pointer(self._stream_or_own(stream))))

    def end(self, *, stream: Stream = None) -> None:
        """Makes the tokens part of their sequences. If a layer is missing, it raises and stays open."""
        with self._use:
            self._call(lib.kv_step_end, stream=stream)
            self._is_open = False

    def abort(self, *, stream: Stream = None) -> None:
        """Leaves every sequence as it was before the pass."""
        with self._use:
            self._is_open = False
            self._call(lib.kv_step_abort, stream=stream)

    def append(
        self,
        layer: int,
        key: TensorLike,
        value: TensorLike | None = None,
        *,
        stream: Stream = None,
        **others: Unpack[OtherRoles],
    ) -> None:
        """Stores [tokens, heads, dim] for all of the pass's tokens, in the order of the entries."""
        rows = self.pool._shape_of(layer).borrow(key, value, others, self._stream_or_own(stream))
        self._call(lib.kv_step_append, layer, rows.pointer, stream=stream)

    def get_state(self, state: int, values: TensorLike, *, stream: Stream = None) -> None:
        """Fills [entries, heads, rows, dim] with the states before the pass; in a tree, for each token."""
        self._move_state(lib.kv_step_get_state, state, values, stream, is_written=True)

    def set_state(self, state: int, values: TensorLike, *, stream: Stream = None) -> None:
        """Takes the states after the pass, in the same shape."""
        self._move_state(lib.kv_step_set_state, state, values, stream, is_written=False)

    def _move_state(
        self, call: Callable[..., int], state: int, values: TensorLike, stream: Stream, is_written: bool
    ) -> None:
        shape = self.pool._shape_of(state)
        tensor = shape.borrow_states(values, ("entries",), self._stream_or_own(stream), is_written)
        with self._use:
            found, needed = tensor.geometry.shape[0], self._counts[_STATES_MOVED]
            if found < needed:
                raise InvalidError(f"values has {found} states, and the pass has {needed}")
            self._call(call, state, tensor.pointer, tensor.geometry.strides[0], stream=stream)

    def commit(self, ids: Iterable[str], leaves: Iterable[int], *, stream: Stream = None) -> None:
        """Between passes: of each sequence's tree, keeps the path to its leaf, or for -1 nothing."""
        names = _c.texts("ids", ids)
        nodes = _c.array("leaves", "int32_t", leaves, len(names))
        self._call(lib.kv_step_commit, names, nodes, len(names), stream=stream)

    def buffer_names(self) -> list[str]:
        names: list[str] = []
        found = _c.sized("kv_buffer")
        with self._use as step:
            while lib.kv_step_list_buffer(step, len(names), found) == lib.KV_OK:
                names.append(_c.from_text(found.name))
        return names

    def buffer(self, name: str, *, host: bool = False) -> View:
        """In the latest pass's shape, on the pool's device or as its host copy. Inputs are read-only."""
        with self._use as step:
            found = _c.filled("kv_buffer", lib.kv_step_find_buffer, step, _c.text("name", name))
            if host and found.host == NULL:
                raise InvalidError(f"the buffer {name} has no host copy; see host_outputs")
            dtype = _ELEMENT_NAMES[found.element]
            return View(
                self,
                int(ffi.cast("uintptr_t", found.host if host else found.device)),
                tuple(found.shape[0 : found.axes]),
                tuple(stride * ELEMENTS[dtype][1] // 8 for stride in found.strides[0 : found.axes]),
                dtype,
                None if host else self.pool.gpu,
                is_read_only=not found.is_output,
            )

    def pass_indirection(self, *, stream: Stream = None) -> None:
        """Copies the generation requests' decoder_indirection_output to decoder_indirection_input."""
        self._call(lib.kv_step_pass_indirection, stream=stream)

    def gather_logits(self, *, stream: Stream = None) -> None:
        """Adds each request's logits for its next token to generation_logits."""
        self._call(lib.kv_step_gather_logits, stream=stream)

    def download(self, name: str, *, stream: Stream = None) -> None:
        """Copies an output, or cache_indirection, to its host copy."""
        self._call(lib.kv_step_download, _c.text("name", name), stream=stream)
