"""One rank's cache of LoRA adapters, and applying them from its pages. See kv-lora(3)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

from . import _c, descriptors
from ._c import NULL, Path, Struct, check, lib
from ._handle import Handle, use, use_if_given
from .adapter import Adapter, AdapterOptions, LoraModel, _module_code
from .descriptors import Descriptor
from .pool import Pool
from .tensors import FLOATS, Stream, TensorLike, borrow_on, operand, stream_pointer

if TYPE_CHECKING:
    from typing_extensions import Unpack

_STATES = {"active": lib.KV_REQUEST_ACTIVE, "paused": lib.KV_REQUEST_PAUSED, "done": lib.KV_REQUEST_DONE}
_TASK_FLAGS = ("cached", "loading", "on_device", "done", "device_done", "pinned")


class TierSize(TypedDict, total=False):
    """At most one, as in kv_tier_size."""

    bytes: int
    module_layers: int
    share: float


class SourceOptions(AdapterOptions, total=False):
    """The flags of kv_lora_source. The options of an adapter are for weights that are a path."""

    prefetch: bool
    replace: bool
    pin: bool


@dataclass(frozen=True)
class TaskInfo:
    """As kv_task_info."""

    is_cached: bool
    is_loading: bool
    is_on_device: bool
    is_done: bool
    is_device_done: bool
    is_pinned: bool
    pages: int
    active_requests: int
    paused_requests: int
    hash: str


@contextlib.contextmanager
def _source(weights: Adapter | Path | None, **options: Unpack[SourceOptions]) -> Iterator[Struct]:
    rest = dict(options)
    flags = _c.flags(
        **{f"lora_{name}": bool(rest.pop(name, False)) for name in ("prefetch", "replace", "pin")}
    )
    if isinstance(weights, Adapter):
        with weights._use as adapter:
            yield Struct("kv_lora_source", flags=flags, adapter=adapter)
    else:
        yield Struct(
            "kv_lora_source", flags=flags, path=weights, options=Struct("kv_adapter_options", **rest)
        )


class LoraCache(Handle):
    """A task is an adapter under an id, and a request is one use of it. Any thread may call at any time."""

    def __init__(
        self,
        pool: Pool,
        model: LoraModel | None,
        *,
        host: TierSize | None = None,
        device: TierSize | None = None,
        load_threads: int | None = None,
        upload_threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Without a model it is disabled: it holds no memory, and accepts every call."""
        options = Struct(
            "kv_lora_options",
            host=host,
            device=device,
            load_threads=load_threads,
            upload_threads=upload_threads,
            timeout=timeout,
        )
        with use("pool", pool, Pool) as owner, use_if_given("model", model, LoraModel) as base:
            self._create(
                "kv_lora_cache",
                (lib.kv_lora_cache_create, owner, base, options),
                lib.kv_lora_cache_destroy,
                pool,
            )
        self.pool = pool
        self.model = model

    def load(self, task: str, weights: Adapter | Path | None, **options: Unpack[SourceOptions]) -> None:
        """Returns once the task is in the host tier."""
        with self._use as cache, _source(weights, **options) as source:
            _c.run(lib.kv_lora_load, cache, _c.text("task", task), source)

    def add_request(
        self,
        request: int,
        task: str | None,
        weights: Adapter | Path | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        """Makes the request an active one of the task, and leaves any loading to the background."""
        names = (_c.unsigned("request", request), _c.text("task", task))
        with self._use as cache, _source(weights, **options) as source:
            _c.run(lib.kv_lora_add_request, cache, *names, source)

    def mark(
        self,
        request: int,
        state: Literal["active", "paused", "done"],
        *,
        task: str | None = None,
        stream: Stream = None,
    ) -> None:
        arguments = (
            _c.unsigned("request", request),
            _c.text("task", task),
            _c.choice("state", state, _STATES),
        )
        with self._use as cache:
            check(lib.kv_lora_mark(cache, *arguments, stream_pointer(stream)))

    def reset_device(self, *, stream: Stream = None) -> None:
        """Makes every task done on the device, until it is next ensured."""
        with self._use as cache:
            check(lib.kv_lora_reset_device(cache, stream_pointer(stream)))

    def pin(self, task: str, pinned: bool = True) -> None:
        with self._use as cache:
            check(lib.kv_lora_pin(cache, _c.text("task", task), bool(pinned)))

    def evict(self, task: str) -> None:
        with self._use as cache:
            check(lib.kv_lora_evict(cache, _c.text("task", task)))

    def task(self, task: str) -> TaskInfo:
        """All zeros for a task that the cache knows nothing of."""
        with self._use as cache:
            info = _c.filled("kv_task_info", lib.kv_lora_get_task, cache, _c.text("task", task))
        states = {f"is_{name}": bool(info.state & _c.flags(**{f"task_{name}": True})) for name in _TASK_FLAGS}
        return _c.record(TaskInfo, info, hash=_c.from_text(info.hash), **states)

    def describe(self) -> Descriptor:
        """Its `lora` has the model, both tiers and the tasks."""
        with self._use as cache:
            return descriptors._ask(lib.kv_lora_describe, cache)


class LoraBatch(Handle):
    def __init__(
        self,
        cache: LoraCache,
        *,
        requests: int | None = None,
        rows: int | None = None,
        experts_per_token: int | None = None,
    ) -> None:
        """The keywords are the most at once."""
        options = Struct(
            "kv_lora_batch_options", requests=requests, rows=rows, experts_per_token=experts_per_token
        )
        with use("cache", cache, LoraCache) as owner:
            self._create(
                "kv_lora_batch",
                (lib.kv_lora_batch_create, owner, options),
                lib.kv_lora_batch_destroy,
                cache,
                exclusive=True,
            )
        self._gpu = cache.pool.gpu

    def ensure(
        self,
        entries: Iterable[tuple[int | None, int]],
        *,
        reset_device: bool = False,
        unknown_is_base: bool = False,
        stream: Stream = None,
    ) -> None:
        """Waits until the tasks are on the device. Each entry is a request, or None, and its next rows."""
        pairs = [(lib.KV_NO_ADAPTER if request is None else request, rows) for request, rows in entries]
        listed = _c.array("entries", "kv_lora_entry", pairs)
        flags = _c.flags(lora_reset_device=reset_device, lora_unknown_is_base=unknown_is_base)
        with self._use as batch:
            check(lib.kv_lora_ensure(batch, listed, len(listed), flags, NULL, stream_pointer(stream)))

    def apply(
        self,
        layer: int,
        module: str,
        x: TensorLike,
        y: TensorLike,
        *,
        experts: TensorLike | None = None,
        leave_magnitudes: bool = False,
        stream: Stream = None,
    ) -> None:
        """y += x @ A.T @ B.T for each row that has an adapter, where x is [rows, in] and y [rows, out].

        With `experts`, int32 of [rows, k], y is [rows, k, out], and x may be [rows, k, in].
        """
        inputs, outputs = borrow_on(self._gpu, "x", x, stream), borrow_on(self._gpu, "y", y, stream)
        has_own_inputs = experts is not None and len(inputs.geometry.shape) == 3
        inputs.check(("rows", "experts", "in") if has_own_inputs else ("rows", "in"), FLOATS)
        outputs.check(
            ("rows", "out") if experts is None else ("rows", "experts", "out"), FLOATS, is_written=True
        )
        call = _c.sized("kv_lora_call")
        call.flags = lib.KV_LORA_LEAVE_MAGNITUDES if leave_magnitudes else 0
        call.x, call.y = operand(inputs), operand(outputs)
        chosen = None
        if experts is not None:
            chosen = borrow_on(self._gpu, "experts", experts, stream)
            call.experts = chosen.check(outputs.geometry.shape[:2], ("int32",), compact_axes=2).pointer
        outputs.check_apart_from(inputs, chosen)
        where = (_c.unsigned("layer", layer, 32), _module_code(module))
        with self._use as batch:
            check(lib.kv_lora_apply(batch, *where, call, stream_pointer(stream)))
