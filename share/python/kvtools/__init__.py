"""Paged KV caches, and transfers between pools whose layouts differ. See kvtools(7)."""

from .adapter import Adapter, AdapterModule, LoraModel, ModuleInfo, ModuleShape
from .adopt import AdoptedPool, LayerArrays
from .attach import AttachedPool
from .attention import Attention, Rope, merge_attention
from .client import Client, diff_sequences, list_pools
from .descriptors import Descriptor, describe_file, describe_system, version
from .errors import (
    BusyError,
    CancelledError,
    ClosedError,
    DamagedError,
    DeniedError,
    DeviceLostError,
    DisabledError,
    Error,
    ExistsError,
    ExpiredError,
    FullError,
    InvalidError,
    LossyError,
    MismatchError,
    NoMemoryError,
    NotCachedError,
    NotFoundError,
    OperatingSystemError,
    PeerLostError,
    TimedOutError,
    TooLargeError,
    UnsupportedError,
)
from .group import Group
from .layout import Capacity, Layout, cross_layer, presets, state_layer
from .lora import LoraBatch, LoraCache, TaskInfo, TierSize
from .pool import Plane, Pool, PoolInfo, Prefix, ReuseInfo
from .rows import Role
from .sequence import Pages, Sequence, SequenceInfo, SequenceOptions
from .server import Server
from .step import Pass, Step
from .tensors import Dtype, Stream, TensorLike
from .transceiver import Event, EventKind, Transceiver
from .views import View

__all__ = [
    "Adapter",
    "AdapterModule",
    "AdoptedPool",
    "AttachedPool",
    "Attention",
    "BusyError",
    "CancelledError",
    "Capacity",
    "Client",
    "ClosedError",
    "DamagedError",
    "DeniedError",
    "Descriptor",
    "DeviceLostError",
    "DisabledError",
    "Dtype",
    "Error",
    "Event",
    "EventKind",
    "ExistsError",
    "ExpiredError",
    "FullError",
    "Group",
    "InvalidError",
    "LayerArrays",
    "Layout",
    "LoraBatch",
    "LoraCache",
    "LoraModel",
    "LossyError",
    "MismatchError",
    "ModuleInfo",
    "ModuleShape",
    "NoMemoryError",
    "NotCachedError",
    "NotFoundError",
    "OperatingSystemError",
    "Pages",
    "Pass",
    "PeerLostError",
    "Plane",
    "Pool",
    "PoolInfo",
    "Prefix",
    "ReuseInfo",
    "Role",
    "Rope",
    "Sequence",
    "SequenceInfo",
    "SequenceOptions",
    "Server",
    "Step",
    "Stream",
    "TaskInfo",
    "TensorLike",
    "TierSize",
    "TimedOutError",
    "TooLargeError",
    "Transceiver",
    "UnsupportedError",
    "View",
    "cross_layer",
    "describe_file",
    "describe_system",
    "diff_sequences",
    "list_pools",
    "merge_attention",
    "presets",
    "state_layer",
    "version",
]
