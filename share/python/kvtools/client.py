"""Everything that the tools ask of a running pool, in this process or any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _c, descriptors
from ._c import Path, Struct, lib
from ._handle import Handle
from .adapter import Adapter, LoraModel
from .descriptors import Descriptor
from .lora import SourceOptions, _source
from .sequence import BlockTables, SequenceOptions, _blocks, _most_tokens, _options
from .transfers import OfferOptions, ReceiveOptions, options_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


def list_pools() -> list[Any]:
    """The pools that are running in the runtime folder."""
    return list(descriptors._ask(lib.kv_list_pools)["pools"])


def diff_sequences(
    a: tuple[str, str] | Path,
    b: tuple[str, str] | Path,
    *,
    key_file: Path | None = None,
    timeout: float | None = None,
) -> Descriptor:
    """Compares two sequences value by value. Each is (pool, id), or the path of a file that holds one."""
    places = [
        Struct("kv_seq_place", pool=place[0], id=place[1])
        if isinstance(place, tuple)
        else Struct("kv_seq_place", path=place)
        for place in (a, b)
    ]
    options = Struct("kv_client_options", key_file=key_file, timeout=timeout)
    return descriptors._ask(lib.kv_diff_sequences, *places, options)


class Client(Handle):
    """Threads take turns with one; open several for concurrent calls. Ctrl-C waits for a call to end."""

    def __init__(
        self, pool: str | Mapping[str, Any], *, key_file: Path | None = None, timeout: float | None = None
    ) -> None:
        """`pool` is a name, "HOST:PORT" or a descriptor. `timeout` is for each call."""
        options = Struct("kv_client_options", key_file=key_file, timeout=timeout)
        if isinstance(pool, Mapping):
            connect, where = lib.kv_client_open_descriptor, descriptors._to_c("pool", pool)
        else:
            connect, where = lib.kv_client_open, _c.text("pool", pool)
        self._create("kv_client", (connect, where, options), lib.kv_client_close, exclusive=True)

    def _ask(self, call: Callable[..., int], *arguments: object) -> Descriptor:
        with self._use as client:
            return descriptors._ask(call, client, *arguments)

    def _tell(self, call: Callable[..., int], *arguments: object) -> None:
        with self._use as client:
            _c.run(call, client, *arguments)

    def describe(self, id: str | None = None) -> Descriptor:
        """The pool with its sequences and transfers; or one sequence with its digest."""
        if id is None:
            return self._ask(lib.kv_client_describe)
        return self._ask(lib.kv_client_describe_seq, _c.text("id", id))

    def offer(self, id: str, **options: Unpack[OfferOptions]) -> Descriptor:
        """Pins a snapshot under a lease, and returns a single-use ticket for it."""
        return self._ask(lib.kv_client_offer, _c.text("id", id), options_for("kv_offer_options", options))

    def offer_blocks(
        self,
        id: str,
        tokens: int,
        tables: BlockTables,
        *,
        lease: float | None = None,
        first_token: int | None = None,
        **options: Unpack[SequenceOptions],
    ) -> Descriptor:
        """Offers written blocks of an adopted pool, whose ranks all have the same tables."""
        offer = Struct("kv_offer_options", lease=lease, first_token=first_token)
        sequence = (_c.text("id", id), _blocks(tokens, tables), _options(options))
        return self._ask(lib.kv_client_offer_blocks, *sequence, offer)

    def withdraw(self, ticket: Mapping[str, Any]) -> None:
        self._tell(lib.kv_client_withdraw, descriptors._to_c("ticket", ticket))

    def renew(self, ticket: Mapping[str, Any], lease: float) -> None:
        self._tell(lib.kv_client_renew, descriptors._to_c("ticket", ticket), lease)

    def receive(self, ticket: Mapping[str, Any], **options: Unpack[ReceiveOptions]) -> Descriptor:
        """Has the pool pull the ticket's sequence. After a temporary failure the ticket is still good."""
        parsed = descriptors._to_c("ticket", ticket)
        return self._ask(lib.kv_client_receive, parsed, options_for("kv_receive_options", options))

    def import_file(
        self,
        path: Path,
        *,
        as_id: str | None = None,
        salt: str | None = None,
        dp_rank: int | None = None,
        lossy: bool = False,
        verify: bool = False,
    ) -> Descriptor:
        """Reads an exchange file or an archive."""
        given = {"as_id": as_id, "salt": salt, "dp_rank": dp_rank, "lossy": lossy, "verify": verify}
        return self._ask(lib.kv_client_import, _c.text("path", path), options_for("kv_import_options", given))

    def export_file(self, id: str, path: Path, *, rank: int | None = None, move: bool = False) -> Descriptor:
        """Writes an exchange file if the name ends in .safetensors, and else an archive."""
        options = options_for("kv_export_options", {"rank": rank, "move": move})
        return self._ask(lib.kv_client_export, _c.text("id", id), _c.text("path", path), options)

    def save(self, path: Path) -> Descriptor:
        """Writes all published sequences to one archive."""
        return self._ask(lib.kv_client_save, _c.text("path", path), _c.NULL)

    def fill(self, id: str, tokens: int, *, seed: int = 0, **options: Unpack[SequenceOptions]) -> Descriptor:
        """Creates a sequence of pseudo-random values."""
        numbers = (_c.unsigned("tokens", tokens), _c.unsigned("seed", seed))
        return self._ask(lib.kv_client_fill, _c.text("id", id), *numbers, _options(options))

    def fork(self, parent: str, child: str, tokens: int | None = None) -> Descriptor:
        names = (_c.text("parent", parent), _c.text("child", child))
        return self._ask(lib.kv_client_fork, *names, _most_tokens(tokens))

    def pop(self, id: str, tokens: int) -> Descriptor:
        return self._ask(lib.kv_client_pop, _c.text("id", id), _c.unsigned("tokens", tokens))

    def set_window(self, id: str, size: int, sinks: int = 0) -> Descriptor:
        counts = (_c.unsigned("size", size), _c.unsigned("sinks", sinks))
        return self._ask(lib.kv_client_set_window, _c.text("id", id), *counts)

    def pause(self, id: str) -> Descriptor:
        return self._ask(lib.kv_client_pause, _c.text("id", id))

    def resume(self, id: str) -> Descriptor:
        return self._ask(lib.kv_client_resume, _c.text("id", id))

    def remove(self, *ids: str) -> None:
        """All of them, or none."""
        self._tell(lib.kv_client_remove, _c.texts("ids", ids), len(ids))

    def cancel(self, id: str) -> None:
        """Ends the sequence's offers, and fails any transfer that is bringing in that id."""
        self._tell(lib.kv_client_cancel, _c.text("id", id))

    def clear(self) -> None:
        self._tell(lib.kv_client_clear)

    def forget_prefixes(self) -> None:
        self._tell(lib.kv_client_forget_prefixes)

    def stop(self) -> None:
        """Returns once the pool has gone, for which its process must close its Server."""
        self._tell(lib.kv_client_stop)

    def lora_model(self) -> LoraModel:
        """The model against which to open adapters for this pool."""
        return LoraModel.from_descriptor(self.describe())

    def lora_describe(self) -> Descriptor:
        return self._ask(lib.kv_client_lora_describe)

    def lora_load(self, task: str, weights: Adapter | Path, **options: Unpack[SourceOptions]) -> Descriptor:
        """Pages an adapter into all ranks, or into none."""
        with _source(weights, **options) as source:
            return self._ask(lib.kv_client_lora_load, _c.text("task", task), source)

    def lora_pin(self, task: str, pinned: bool = True) -> Descriptor:
        return self._ask(lib.kv_client_lora_pin, _c.text("task", task), bool(pinned))

    def lora_evict(self, task: str) -> Descriptor:
        return self._ask(lib.kv_client_lora_evict, _c.text("task", task))

    def lora_export(self, task: str, path: Path) -> Descriptor:
        """Gathers the task from all ranks into a safetensors file."""
        return self._ask(lib.kv_client_lora_export, _c.text("task", task), _c.text("path", path))
