"""The options of sends and receives, which clients and transceivers share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from . import _c
from ._c import Struct

_FLAGS = {
    "move": "move",
    "streaming": "stream",
    "lossy": "allow_lossy",
    "verify": "verify",
    "into": "into",
    "await_ranks": "await_ranks",
    "require_rdma": "require_rdma",
    "no_reuse": "no_reuse",
}


class OfferOptions(TypedDict, total=False):
    """As in kv_offer_options."""

    lease: float
    move: bool
    streaming: bool  # KV_STREAM
    first_token: int
    generation: int
    dp_rank: int


class ReceiveOptions(TypedDict, total=False):
    """As in kv_receive_options."""

    as_id: str
    transport: str
    timeout: float
    lossy: bool
    verify: bool
    into: bool
    await_ranks: bool
    require_rdma: bool
    no_reuse: bool
    first_token: int
    generation: int
    dp_rank: int


def options_for(kind: str, options: Mapping[str, Any]) -> Struct:
    fields = {"as" if name == "as_id" else name: value for name, value in options.items()}
    flags = _c.flags(**{flag: fields.pop(name, False) for name, flag in _FLAGS.items()})
    return Struct(kind, flags=flags, **fields)
