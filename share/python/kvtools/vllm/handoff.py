"""What a prefill's kv_transfer_params tell the decode side. They come by way of HTTP, so are checked."""

from __future__ import annotations

import array
import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..descriptors import Descriptor
from ..errors import InvalidError, MismatchError

if TYPE_CHECKING:
    from vllm.v1.request import Request


def _fingerprint(request: Request, tokens: int) -> str:
    digest = hashlib.sha256(array.array("q", request.all_token_ids[:tokens]))
    digest.update(ascii(request.lora_request and request.lora_request.lora_name).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class Handoff:
    ticket: Descriptor
    tokens: int  # of the prompt; decode computes the others

    @property
    def offer(self) -> str:
        return str(self.ticket["ticket"]["id"])

    @property
    def sender(self) -> str:
        return str(self.ticket["ticket"]["instance"])

    @property
    def lease(self) -> float:
        return float(self.ticket["ticket"]["lease_seconds"])

    def parameters(self, request: Request) -> dict[str, Any]:
        ours = {"ticket": self.ticket, "tokens": self.tokens, "prompt": _fingerprint(request, self.tokens)}
        return {"do_remote_prefill": True, "do_remote_decode": False, "kvtools": ours}

    @classmethod
    def read(cls, request: Request) -> Handoff:
        """libkv checks the rest of the ticket."""
        match request.kv_transfer_params.get("kvtools"):
            case {
                "ticket": {
                    "ticket": {"id": str(), "instance": str(), "lease_seconds": int() | float() as lease}
                },
                "tokens": int(tokens),
                "prompt": str(),
            } as ours if tokens > 0 and 0 < lease < 1e9:
                return cls(ours["ticket"], tokens)
        raise InvalidError("kv_transfer_params lack a 'kvtools' as the prefill instance has given it")

    def check_against(self, request: Request) -> None:
        theirs = request.kv_transfer_params["kvtools"]["prompt"]
        if self.tokens >= request.num_prompt_tokens or theirs != _fingerprint(request, self.tokens):
            raise MismatchError("the prefill was of another prompt, or with another adapter")
