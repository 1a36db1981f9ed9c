"""Hugging Face transformers on a pool. See kv-transformers(7).

Importing this registers libkv's attention as attn_implementation="kvtools".
"""

from .adapters import PagedAdapters, lora_model_of
from .attention import ATTENTION
from .cache import PoolCache
from .files import load_cache, save_cache
from .geometry import layout_of

__all__ = [
    "ATTENTION",
    "PagedAdapters",
    "PoolCache",
    "layout_of",
    "load_cache",
    "lora_model_of",
    "save_cache",
]
