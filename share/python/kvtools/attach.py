"""One rank of a running pool, mapped into an engine. See kv-attach(3)."""

from . import _c
from ._c import Struct, lib
from .layout import Layout
from .pool import Pool


class AttachedPool(Pool):
    """What it has published stays in the pool. All else is released on closing, or when the process ends."""

    def __init__(
        self,
        name: str,
        *,
        rank: int = 0,
        threads: int | None = None,
        multiprocessors: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """`timeout` is for each request to the pool."""
        options = Struct(
            "kv_attach_options", rank=rank, threads=threads, multiprocessors=multiprocessors, timeout=timeout
        )
        pool = self._create(
            "kv_pool", (lib.kv_pool_attach, _c.text("name", name), options), lib.kv_pool_destroy
        )
        self._survey(pool, Layout._copy_of(lib.kv_pool_layout(pool)), rank)
