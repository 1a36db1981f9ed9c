"""What the scheduler's half of the connector and the workers' half tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ..descriptors import Descriptor


@dataclass
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    pool: Descriptor
    is_packed: bool  # so that only whole blocks can move


@dataclass
class Load:
    id: str  # of the sequence
    tokens: int
    tables: list[list[int]]


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """One step's news, by vLLM's request ids. Loads are taken up before failures."""

    offers: dict[str, str] = field(default_factory=dict)  # the id under which the blocks are offered
    loads: dict[str, Load | None] = field(default_factory=dict)  # None has failed before it began
    failures: set[str] = field(default_factory=set)
