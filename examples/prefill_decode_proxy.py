"""A minimal proxy that has one server compute each prompt, and another generate from it.

    python examples/prefill_decode_proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200

It speaks vLLM's `kv_transfer_params`, as the gateways that are made for this do.
"""

import argparse
import contextlib
from typing import Any

import aiohttp
from aiohttp import web

ONLY_PREFILL = {"max_tokens": 1, "n": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
NOT_FOR_PREFILL = "max_completion_tokens", "min_tokens", "stream_options"
PASSED_ON = "Authorization", "X-Request-Id"


def make_app(prefill_url: str, decode_url: str) -> web.Application:
    async def prefill(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> Any:
        """Where the prompt's pages are. If that server fails, the other computes the prompt itself."""
        own = {name: value for name, value in body.items() if name not in NOT_FOR_PREFILL} | ONLY_PREFILL
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post(prefill_url + path, json=own) as response:
                return (await response.json()).get("kv_transfer_params")
        return None

    async def generate(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
            body["kv_transfer_params"] = await prefill(session, request.path, body)
            async with session.post(decode_url + request.path, json=body) as decoded:
                response = web.StreamResponse(status=decoded.status, headers={"Content-Type": decoded.content_type})
                await response.prepare(request)
                async for data in decoded.content.iter_any():
                    await response.write(data)
        return response

    app = web.Application(client_max_size=32 << 20)
    app.add_routes([web.post("/v1/completions", generate), web.post("/v1/chat/completions", generate)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", required=True)
    parser.add_argument("--decode", required=True)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    web.run_app(make_app(arguments.prefill, arguments.decode), host="127.0.0.1", port=arguments.port)
