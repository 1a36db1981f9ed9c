"""In place of a model's arithmetic: cached values that follow from the tokens so far and their place."""

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models.utils import extract_layer_index

PRIME = 1_000_003
VOCABULARY = 250


def extend_history(history, tokens):
    """history[i] depends on the tokens up to the i-th."""
    for token in tokens:
        history.append(((history[-1] if history else 1) * 7919 + token * 31 + 17) % PRIME)


def next_token(history):
    return history[-1] % VOCABULARY


def continuation(prompt, count):
    history, tokens = [], []
    extend_history(history, prompt)
    for _ in range(count):
        tokens.append(next_token(history))
        extend_history(history, tokens[-1:])
    return tokens


def values_at(seeds, places):
    """Small integers, which every dtype holds exactly."""
    return ((seeds + 1) * (places * 7907 % PRIME + 3) % PRIME % 31 - 15).float()


class AttentionPages:
    def __init__(self, name, module, group, tensor, total_heads):
        self.name, self.tensor = name, tensor
        self.parts, self.reach = group.block_size // tensor.shape[2], group.sliding_window_reach
        _, heads, _, width = tensor.shape
        tp = get_tp_group()
        self.heads = torch.arange(heads).view(1, -1)
        first_head = tp.rank_in_group * total_heads // tp.world_size
        places = (extract_layer_index(name) * 64 + first_head + self.heads.view(-1, 1)) * 1024
        self.places = places + torch.arange(width)
        self.scales = torch.ones(width)
        if tensor.dtype == torch.uint8:
            self.tensor = tensor.view(torch.float8_e4m3fn)
            module._k_scale, module._v_scale = torch.tensor([0.25, 2.0]) / (1 + extract_layer_index(name) % 2)
            self.scales[: module.head_size], self.scales[module.head_size :] = (
                module._k_scale,
                module._v_scale,
            )
        if module.get_attn_backend().get_name() == "CPU_ATTN":  # like it, scatter a token over its block
            self.tensor = tensor.view(len(tensor), heads, width, -1).transpose(2, 3)

    def index(self, table, tokens):
        block = self.tensor.shape[2]
        blocks = (
            torch.tensor(table)[tokens // block // self.parts] * self.parts + tokens // block % self.parts
        )
        return blocks.view(-1, 1), self.heads, (tokens % block).view(-1, 1)

    def expected(self, history, tokens):
        return values_at(torch.tensor(history)[tokens].view(-1, 1, 1), self.places) / self.scales

    def advance(self, table, history, computed, end):
        seen = torch.arange(max(computed - self.reach, 0) if self.reach else 0, computed)
        wrong = (self.tensor[self.index(table, seen)].float() != self.expected(history, seen)).any(2).any(1)
        assert not wrong.any(), f"{self.name} has wrong values for the tokens {seen[wrong].tolist()}"
        new = torch.arange(computed, end)
        self.tensor[self.index(table, new)] = self.expected(history, new).to(self.tensor.dtype)


class StatePages:
    def __init__(self, name, group, tensor):
        spec = group.kv_cache_specs[name]
        self.name, self.block = name, group.block_size
        conv, temporal = spec.split_states(tensor)
        rank, conv_spec = get_tp_group().rank_in_group, spec.components["conv"]
        parts = [
            part * 4096 + rank * size + torch.arange(size) for part, (_, size) in enumerate(conv_spec.parts)
        ]
        self.states = [conv if conv_spec.dim_first else conv.transpose(1, 2), temporal]
        size, layer = temporal[0].numel(), extract_layer_index(name) * 200_003
        self.places = [
            layer + torch.cat(parts).view(-1, 1) * 8 + torch.arange(conv_spec.state_len),
            layer + (rank * size + torch.arange(size)).view(temporal.shape[1:]),
        ]

    def advance(self, table, history, computed, end):
        for states, places in zip(self.states, self.places, strict=True):
            if computed:
                found = states[table[(computed - 1) // self.block]].float()
                assert torch.equal(found, values_at(history[computed - 1], places)), (
                    f"{self.name} has a wrong state"
                )
            states[table[(end - 1) // self.block]] = values_at(history[end - 1], places).to(states.dtype)
