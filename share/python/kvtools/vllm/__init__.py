"""Hands KV caches from vLLM's prefill instances to its decode instances. See kv-vllm(7)."""

from .connector import KvToolsConnector

__all__ = ["KvToolsConnector"]
