#!/usr/bin/env python3
"""Puts one address in front of vLLM's prefill and decode instances. See kv-vllm(7).

It needs only aiohttp, which comes with vLLM.
"""

import argparse
import itertools
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

PATHS = ("/v1/completions", "/v1/chat/completions")
FORWARDED_HEADERS = ("Authorization", "X-Request-Id")
LARGEST_REQUEST = 256 << 20


def for_prefill(body: dict[str, Any]) -> dict[str, Any]:
    """The same prompt, for one token that nobody reads."""
    of_the_answer = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")
    kept = {key: value for key, value in body.items() if key not in of_the_answer}
    return kept | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


def count_prompts(body: dict[str, Any]) -> int:
    """A list is a batch, unless it is one prompt's tokens."""
    given = [body[key] for key in ("prompt", "prompt_embeds") if body.get(key)]
    return sum(len(one) if isinstance(one, list) and not isinstance(one[0], int) else 1 for one in given)


async def read_body(request: web.Request) -> dict[str, Any]:
    try:
        body = await request.json()
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"the body is not JSON: {error}\n") from None
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object\n")
    return body


async def relay(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
    await response.prepare(request)
    try:
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
    except aiohttp.ClientError:  # too late for a status, and an orderly end would pass for a whole answer
        if request.transport is not None:
            request.transport.abort()
    return response


class Proxy:
    def __init__(self, prefills: list[str], decodes: list[str]) -> None:
        self._prefills, self._decodes = itertools.cycle(prefills), itertools.cycle(decodes)

    async def keep_session(self, _: web.Application) -> AsyncIterator[None]:
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(
            timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
        ) as self._session:
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        headers = {name: request.headers[name] for name in FORWARDED_HEADERS if name in request.headers}
        prefill, decode = (next(urls).rstrip("/") + request.path for urls in (self._prefills, self._decodes))
        body["kv_transfer_params"] = None  # never the client's: a ticket makes decode connect where it says
        try:
            if count_prompts(body) <= 1:  # an answer has room for only one ticket
                async with self._session.post(prefill, json=for_prefill(body), headers=headers) as answer:
                    if not answer.ok:
                        return await relay(request, answer)
                    body["kv_transfer_params"] = (await answer.json()).get("kv_transfer_params")
            async with self._session.post(decode, json=body, headers=headers) as answer:
                return await relay(request, answer)
        except aiohttp.ClientError as error:
            raise web.HTTPBadGateway(text=f"{error}\n") from None


def make_application(prefills: list[str], decodes: list[str]) -> web.Application:
    proxy = Proxy(prefills, decodes)
    application = web.Application(client_max_size=LARGEST_REQUEST)
    application.cleanup_ctx.append(proxy.keep_session)
    application.add_routes([web.post(path, proxy.complete) for path in PATHS])
    return application


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", nargs="+", required=True, metavar="URL", help="used in turn")
    parser.add_argument("--decode", nargs="+", required=True, metavar="URL", help="used in turn")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    application = make_application(options.prefill, options.decode)
    web.run_app(application, host=options.host, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
