"""What the example proxy sends where."""

import asyncio
import runpy
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "share/examples/vllm_proxy.py"))


async def parameters_sent(body):
    """By the instance that has got them."""
    sent = {}

    async def complete(request):
        sent[request.match_info["role"]] = (await request.json())["kv_transfer_params"]
        return web.json_response({"kv_transfer_params": "the prefill's"})

    instances = web.Application()
    instances.add_routes([web.post("/{role}/v1/completions", complete)])
    async with TestServer(instances, host="127.0.0.1") as server:
        proxy = EXAMPLE["make_application"](
            *([str(server.make_url(role))] for role in ("/prefill", "/decode"))
        )
        async with TestClient(TestServer(proxy, host="127.0.0.1")) as client:
            answer = await client.post("/v1/completions", json=body | {"kv_transfer_params": "the client's"})
            assert answer.ok
    return sent


@pytest.mark.parametrize("prompt", ["text", ["text"], [1, 2], [[1, 2]]], ids=str)
def test_one_prompt_is_prefilled(prompt):
    sent = asyncio.run(parameters_sent({"prompt": prompt}))
    assert sent == {"prefill": {"do_remote_decode": True}, "decode": "the prefill's"}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a", "b"]},
        {"prompt": [[1], [2]]},
        {"prompt_embeds": ["a", "b"]},
        {"prompt": "a", "prompt_embeds": "b"},
    ],
    ids=str,
)
def test_a_batch_of_prompts_goes_straight_to_decode(body):
    assert asyncio.run(parameters_sent(body)) == {"decode": None}
