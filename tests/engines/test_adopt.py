"""The caches of the engines that people run, adopted, and checked by PyTorch's own indexing."""

import itertools
import json
import subprocess
from contextlib import ExitStack

import pytest
import safetensors.torch
import torch
from support import tool

import kvtools as kv

# As many heads as tokens in a block, so that no shape betrays a swap of the two. The last block is partial.
LAYERS, BLOCKS, BLOCK, HEADS, DIM, TOKENS = 3, 24, 4, 4, 8, 18

# The axes of one tensor, outermost first: layer, keys or values, block, token, head and dim. An engine has a
# tensor for each value of those that are missing. Then the tokens of a block.
ENGINES = {
    "vllm fused HND": ("BHNKD", BLOCK),
    "vllm fused NHD": ("BNHKD", BLOCK),
    **{f"vllm {order}C": (order + "KD", BLOCK) for order in ("LBHN", "LBNH", "LHBN", "BLHN", "BLNH", "BHLN")},
    "flash-attention NHD": ("KBNHD", BLOCK),
    "flash-attention HND": ("KBHND", BLOCK),
    "flashinfer NHD": ("BKNHD", BLOCK),
    "flashinfer HND": ("BKHND", BLOCK),
    "vllm cross-layer": ("BLKNHD", BLOCK),
    "sglang": ("BNHD", 1),
    "tensorrt-llm": ("BLKHND", BLOCK),
    "transformers": ("BHND", TOKENS + 3),
    "kvbm": ("BHLKND", BLOCK),
}


class Cache:
    """An engine's tensors, full of noise."""

    def __init__(self, axes, block, dtype=torch.bfloat16):
        self.axes, self.block = axes, block
        lengths = dict(L=LAYERS, K=2, B=BLOCKS, N=block, H=HEADS, D=DIM)
        self.outer = [axis for axis in "LK" if axis not in axes]
        self.tensors = {
            place: torch.randn([lengths[axis] for axis in axes]).to(dtype)
            for place in itertools.product(*(range(lengths[axis]) for axis in self.outer))
        }
        self.table = torch.randperm(BLOCKS)[: -(-TOKENS // block)].tolist()

    def at(self, **where):
        tensor = self.tensors[tuple(where[axis] for axis in self.outer)]
        return tensor[tuple(where.get(axis, slice(None)) for axis in self.axes)]

    def rows(self):
        """For each layer, its keys and then its values, a view of each token's [heads, dim]."""
        return [
            self.at(L=layer, K=half, B=self.table[token // self.block], N=token % self.block)
            for layer, half, token in itertools.product(range(LAYERS), range(2), range(TOKENS))
        ]

    def contents(self):
        return torch.stack(self.rows()).view(LAYERS, 2, TOKENS, HEADS, DIM)

    def adopt(self, dtype="bf16", scales=None, **options):
        order = [axis for axis in self.axes if axis not in "LK"]
        layers = {
            layer: kv.LayerArrays(
                *(self.at(L=layer, K=half).permute([order.index(a) for a in "BNHD"]) for half in range(2)),
                **(scales[layer] if scales else {}),
            )
            for layer in range(LAYERS)
        }
        layout = kv.Layout(
            layers=LAYERS, kv_heads=HEADS, head_dim=DIM, dtype=dtype, tokens_per_block=self.block
        )
        return kv.AdoptedPool(layout, layers, threads=1, **options)


@pytest.fixture(autouse=True)
def seeded(seed):
    torch.manual_seed(seed)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(pool, name):
            stack.enter_context(pool)
            stack.enter_context(kv.Server(pool, name, listen="127.0.0.1:0"))
            return pool

        yield start


def move(source, source_table, target, pool, target_table, **options):
    with kv.Client(source) as sender, kv.Client(target) as receiver:
        sequence = pool.bind("s", TOKENS, [target_table])
        receiver.receive(sender.offer_blocks("s", TOKENS, [source_table]), into=True, **options)
    sequence.remove()
    pool.wait_released("s")


@pytest.mark.parametrize("name", ENGINES)
def test_each_layout_reaches_every_other_and_touches_nothing_else(name, serve):
    source = Cache(*ENGINES[name])
    sender = serve(source.adopt(), "source")
    for number, target_name in enumerate(ENGINES):
        target, expected = Cache(*ENGINES[target_name]), Cache(*ENGINES[target_name])
        expected.table = target.table
        expected.tensors = {place: tensor.clone() for place, tensor in target.tensors.items()}
        for row, sent in zip(expected.rows(), source.rows(), strict=True):
            row.copy_(sent)
        with target.adopt() as pool, kv.Server(pool, f"target{number}"):
            move("source", source.table, f"target{number}", pool, target.table, verify=True)
        for place, tensor in target.tensors.items():
            assert torch.equal(tensor, expected.tensors[place]), target_name
        sender.wait_released("s")


def pipe(*commands):
    text = None
    for command in commands:
        text = subprocess.run(command, input=text, stdout=subprocess.PIPE, check=True, timeout=60).stdout
    return json.loads(text)


@pytest.mark.parametrize("transport", ["auto", "ucx"])
@pytest.mark.parametrize("name", ["vllm fused HND", "sglang", "kvbm"])
def test_the_tools_serve_an_adopted_pool_like_any_other(name, transport, serve, tmp_path):
    source, target = Cache(*ENGINES[name]), Cache(*ENGINES["flash-attention NHD"])
    serve(source.adopt(), "a").bind("s", TOKENS, [source.table]).publish()
    pool = serve(target.adopt(), "b")
    pool.lend(range(5, 15))

    pipe(["kv-send", "a", "s"], ["kv-recv", "b", "--verify", "--transport", transport])
    target.table = pool["s"].pages(0).pages
    assert set(target.table) <= set(range(5, 15))
    assert torch.equal(target.contents(), source.contents())
    assert torch.equal(torch.from_dlpack(pool.plane(1, kv.Role.VALUE)), target.at(L=1, K=1))

    assert tool("kv-inspect", "--diff", "a/s", "b/s")["diff"]["equal"]
    assert tool("kv-inspect", "b")["pool"]["adopted"]
    tool("kv-send", "b", "s", "-o", tmp_path / "s.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "s.safetensors")
    assert torch.equal(saved["layers.2.value"].transpose(0, 1), source.contents()[2, 1])

    with pytest.raises(kv.BusyError):
        pool.recall(range(5, 15))
    tool("kv-ctl", "b", "rm", "s")
    pool.recall(range(5, 15))


def test_mla_of_vllm_reaches_that_of_sglang(serve):
    def adopt(tensors, block):
        layout = kv.Layout(layers=LAYERS, mla=True, head_dim=576, dtype="bf16", tokens_per_block=block)
        arrays = [kv.LayerArrays(tensor.view(-1, block, 1, 576)) for tensor in tensors]
        return kv.AdoptedPool(layout, dict(enumerate(arrays)))

    paged = torch.randn(LAYERS, BLOCKS, BLOCK, 576).bfloat16()
    flat = torch.zeros(LAYERS, BLOCKS, 1, 576).bfloat16()
    blocks, slots = torch.randperm(BLOCKS)[:5], torch.randperm(BLOCKS)[:TOKENS]
    serve(adopt(paged, BLOCK), "a")
    move("a", blocks, "b", serve(adopt(flat, 1), "b"), slots)
    assert torch.equal(flat[:, slots, 0], paged[:, blocks].flatten(1, 2)[:, :TOKENS])


def test_deepseeks_packed_rows_keep_every_bit(serve):
    def adopt(tensors):
        fields = dict(mla=True, head_dim=64, indexer_dim=512, indexer_quant_block=128, dtype="bf16")
        arrays = [
            kv.LayerArrays(
                rows[..., 528:].view(torch.bfloat16),
                indexer=rows[..., :512].view(torch.float8_e4m3fn),
                indexer_scale=rows[..., 512:528].view(torch.float32),
            )
            for rows in tensors.unsqueeze(3)
        ]
        layout = kv.Layout(layers=LAYERS, tokens_per_block=tensors.shape[2], **fields)
        return kv.AdoptedPool(layout, dict(enumerate(arrays)))

    source, target = (torch.randint(256, (LAYERS, BLOCKS, n, 656), dtype=torch.uint8) for n in (BLOCK, 7))
    serve(adopt(source), "a")
    move("a", [9, 2, 7, 0, 4], "b", serve(adopt(target), "b"), [5, 1, 3])
    sent = source[:, [9, 2, 7, 0, 4]].flatten(1, 2)[:, :TOKENS]
    assert torch.equal(target[:, [5, 1, 3]].flatten(1, 2)[:, :TOKENS], sent)


@pytest.mark.parametrize("shape", [(), (HEADS,)], ids=["one scale", "a scale for each head"])
@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_with_an_engines_scales_rounds_as_pytorch_does(dtype, shape, serve):
    codes = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}[dtype]
    wide, back = Cache("KBNHD", BLOCK, torch.float32), Cache("BKHND", 3, torch.float32)
    narrow = Cache("BHNKD", 8, codes)
    scales = 2.0 ** torch.randint(-9, 2, (LAYERS, 2, *shape))  # the small ones saturate e4m3
    given = [dict(key_scale=layer[0], value_scale=layer[1]) for layer in scales]
    serve(wide.adopt("f32"), "wide")
    pool = serve(narrow.adopt(dtype, given, fixed_scales=True), "narrow")

    move("wide", wide.table, "narrow", pool, narrow.table, lossy=True)
    by_row, limit = scales.view(LAYERS, 2, 1, -1, 1), torch.finfo(codes).max
    expected = (wide.contents() / by_row).clamp(-limit, limit).to(codes).float()
    assert torch.equal(narrow.contents().float(), expected)

    move("narrow", narrow.table, "back", serve(back.adopt("f32"), "back"), back.table)
    assert torch.equal(back.contents(), expected * by_row)
