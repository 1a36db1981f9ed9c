"""The layers of a PoolCache, which hold nothing between the model's calls."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DummyLayer, LinearAttentionLayer

from ..errors import InvalidError
from ..layout import state_layer
from . import forward
from .batch import Batch
from .forward import Forward
from .geometry import ATTENDING, refuse_gradients
from .states import States


class PagedLayer(CacheLayerMixin):  # type: ignore[misc, unused-ignore]
    supports_early_init = False
    is_croppable = True

    def __init__(self, batch: Batch, index: int, geometry: dict[str, Any]) -> None:
        CacheLayerMixin.__init__(self)
        self._batch, self._index = batch, index
        self._is_mla = geometry["kind"] == "mla"
        self.sliding_window: int = geometry["window"]
        self.is_sliding = self.sliding_window > 0
        self.is_initialized = True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        pass

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With MLA, the two are the latent and the rotary part of the key."""
        call = forward.current.get()
        if call is None or call.batch is not self._batch:
            raise InvalidError("a PoolCache works only within a call of the model that it was made for")
        new = [torch.cat([key_states, value_states], dim=-1)] if self._is_mla else [key_states, value_states]
        call.step.append(self._index, *map(call.pack, new))
        if call.reads_pages:
            call.given[self._index] = (key_states, value_states)
            return key_states, value_states
        whole = call.gather(self._index, self.get_mask_sizes(0)[1], new)
        keys, values = whole[0].tensor_split([key_states.shape[-1]], dim=-1) if self._is_mla else whole
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = max(self._batch.columns - self.sliding_window + 1, 0) if self.is_sliding else 0
        return self._batch.columns - first + query_length, first

    def get_seq_length(self) -> int:
        return self._batch.columns

    def get_max_length(self) -> int:
        return self.sliding_window or -1


class StateLayer(LinearAttentionLayer):  # type: ignore[misc, unused-ignore]
    """transformers' own layer, which has the pool's states for the length of a call."""

    is_compileable = False
    is_croppable = False

    def __init__(self, index: int, geometry: dict[str, Any], convolutions: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=convolutions)
        self._index = index
        self._states = States(index, geometry.get("states", []), convolutions)

    def fetch(self, call: Forward, dtype: torch.dtype) -> None:
        if not call.batch.is_real.any():
            return
        rows, device = len(call.batch.sequences), call.batch.pool.device
        sections = self._states.allocate(len(call.rows), device)
        for number, section in enumerate(sections):
            call.step.get_state(state_layer(self._index, number), section)
        if len(call.rows) < rows:
            places = torch.tensor(call.rows, device=device)
            sections = [s.new_zeros((rows, *s.shape[1:])).index_copy_(0, places, s) for s in sections]
        self._states.put(self, sections, dtype)
        self.cumulative_length_linear.fill_(call.batch.columns)

    def store(self, call: Forward) -> None:
        for number, section in enumerate(self._states.take(self)):
            refuse_gradients(section)
            in_pass = section if len(call.rows) == len(section) else section[call.rows]
            call.step.set_state(state_layer(self._index, number), in_pass)

    def forget(self) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=self.number_of_states)


class HybridLayer(StateLayer, PagedLayer):
    def __init__(self, batch: Batch, index: int, geometry: dict[str, Any], convolutions: int) -> None:
        StateLayer.__init__(self, index, geometry, convolutions)
        PagedLayer.__init__(self, batch, index, geometry)

    get_seq_length = PagedLayer.get_seq_length
    get_max_length = PagedLayer.get_max_length


def make_layer(batch: Batch, index: int, geometry: dict[str, Any], settings: dict[str, Any]) -> Any:
    convolutions = settings.get("number_of_states", 1)
    if geometry["kind"] in ATTENDING:
        has_states = "states" in geometry
        return (
            HybridLayer(batch, index, geometry, convolutions)
            if has_states
            else PagedLayer(batch, index, geometry)
        )
    return DummyLayer() if geometry["kind"] == "none" else StateLayer(index, geometry, convolutions)
