"""Measures how requests and faults bear on each other, with real servers on loopback. It needs Linux.

python scripts/bench_fleet.py MODEL isolation | kills | offload | prefill-decode
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from meshserve.serving.transport.channel import unused_port

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
PROXY = Path(__file__).parents[1] / "examples/prefill_decode_proxy.py"


class Server(NamedTuple):
    url: str
    pid: int
    log: Path

    @property
    def peak_megabytes(self) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) // 1000


@contextlib.contextmanager
def running(command: list[Any], probe: str = "/health") -> Iterator[Server]:
    port = unused_port()
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while not answers(f"http://127.0.0.1:{port}", probe):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            yield Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
        finally:
            process.kill()
            process.wait()


def answers(url: str, probe: str) -> bool:
    """With no `probe`, any answer will do."""
    try:
        urllib.request.urlopen(url + probe).close()
    except OSError as error:
        return not probe and hasattr(error, "code")
    return True


def serving(model: str, *flags: Any, core: int | None = None) -> contextlib.AbstractContextManager[Server]:
    pinned = [] if core is None else ["taskset", "--cpu-list", core]
    return running([*pinned, sys.executable, "-m", "meshserve.serving.cli", "serve", model, "--grpc-port", 0, *flags])


def random_prompt(length: int, seed: float) -> list[int]:
    return random.Random(seed).choices(range(300, 20_000), k=length)


async def tokens(http: aiohttp.ClientSession, url: str, prompt: Any, count: int) -> AsyncIterator[int]:
    body = {"prompt": prompt, "max_tokens": count, "stream": True, **GREEDY}
    async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                for token_id in json.loads(line[6:])["choices"][0]["token_ids"]:
                    yield token_id


async def first_token_seconds(http: aiohttp.ClientSession, url: str, prompt: Any) -> float:
    started = time.monotonic()
    async for _ in tokens(http, url, prompt, 1):
        pass
    return time.monotonic() - started


async def record_gaps(http: aiohttp.ClientSession, url: str, gaps: list[float]) -> None:
    """Keeps one stream running until it is cancelled."""
    while True:
        last = None
        async for _ in tokens(http, url, "Once upon a time", 1500):
            gaps += [time.monotonic() - last] if last else []
            last = time.monotonic()


async def isolation(http: aiohttp.ClientSession, model: str) -> None:
    async def send(body: dict[str, Any]) -> int:
        async with http.post(f"{server.url}/v1/completions", json={"max_tokens": 1} | body) as response:
            async for _ in response.content.iter_any():
                pass
        return response.status

    async def poll_health(waits: list[float]) -> None:
        while True:
            started = time.monotonic()
            async with http.get(f"{server.url}/health"):
                waits.append(time.monotonic() - started)
            await asyncio.sleep(0.05)

    cases = {
        "500 words, prompt_logprobs 20, n 64": [{"prompt": "word " * 500, "prompt_logprobs": 20, "n": 64}],
        "eight of 2 MB, truncated": [
            {"prompt": f"{n} word " * 300_000, "truncate_prompt_tokens": 200} for n in range(8)
        ],
        "one of 10 MB, truncated": [{"prompt": "other " * 1_700_000, "truncate_prompt_tokens": 200}],
        "8,000 tokens, prompt_logprobs 20": [{"prompt": random_prompt(8000, 1), "prompt_logprobs": 20}],
        "8,000 tokens, n 128": [{"prompt": random_prompt(8000, 2), "n": 128, "max_tokens": 4}],
        "n 128, 100 tokens each": [{"prompt": "Hello", "n": 128, "max_tokens": 100, "ignore_eos": True}],
    }
    print("| Beside | It took | /health | A stream's gap | First token of Hi | Front end's peak |")
    with serving(model) as server:
        for name, bodies in cases.items():
            health: list[float] = []
            gaps: list[float] = []
            firsts: list[float] = []
            probes = map(asyncio.create_task, (poll_health(health), record_gaps(http, server.url, gaps)))
            started = time.monotonic()
            with contextlib.ExitStack() as stack:
                for probe in probes:
                    stack.callback(probe.cancel)
                await asyncio.sleep(0.3)
                work = asyncio.gather(*map(send, bodies))
                while not work.done():
                    firsts.append(await first_token_seconds(http, server.url, "Hi"))
                    await asyncio.wait([work], timeout=0.3)
            assert set(work.result()) == {200}, work.result()
            worst = " | ".join(f"{max(waits):.2f} s" for waits in (health, gaps, firsts))
            print(f"| {name} | {time.monotonic() - started:.0f} s | {worst} | {server.peak_megabytes} MB |", flush=True)


async def kills(http: aiohttp.ClientSession, model: str, seconds: int = 300, streams: int = 8) -> None:
    prompts = [f"{number} is the number of" for number in range(2, 2 + 2 * streams)]
    gaps = []

    async def complete(prompt: str) -> list[int]:
        arrivals = [(token_id, time.monotonic()) async for token_id in tokens(http, server.url, prompt, 48)]
        gaps.extend(later - earlier for (_, earlier), (_, later) in itertools.pairwise(arrivals))
        return [token_id for token_id, _ in arrivals]

    async def client(own: list[str]) -> None:
        for prompt in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(own)):
            try:
                outcomes.append("equal" if await complete(prompt) == expected[prompt] else "different")
            except (aiohttp.ClientError, KeyError):
                outcomes.append("lost")

    with serving(
        model, "--data-parallel-size", 2, "--max-num-seqs", streams, "--max-num-batched-tokens", 128
    ) as server:
        expected = dict(zip(prompts, await asyncio.gather(*map(complete, prompts)), strict=True))
        outcomes: list[str] = []
        end = time.monotonic() + seconds
        load = asyncio.gather(*(client(prompts[number::streams]) for number in range(streams)))
        victims = 0
        while not (await asyncio.wait([load], timeout=20))[0]:
            os.kill(int(re.findall(r"engine process (\d+)", server.log.read_text())[victims]), signal.SIGKILL)
            victims += 1
    counts = ", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("equal", "different", "lost"))
    print(f"{victims} workers killed in {seconds} s. Requests: {counts}. Longest gap in a stream: {max(gaps):.1f} s.")


async def offload(http: aiohttp.ClientSession, model: str, conversations: int = 8) -> None:
    prompts = [random_prompt(1000, seed) for seed in range(conversations)]
    flags = "--max-model-len", 1100, "--num-gpu-blocks-override", conversations * 1000 // 16 // 4
    for name, more in {"recomputed": (), "from the host": ("--kv-offloading-size", 1)}.items():
        with serving(model, *flags, *more) as server:
            turns = [*prompts, *([*prompt, *random_prompt(20, -1)] for prompt in prompts)]
            waits = [await first_token_seconds(http, server.url, prompt) for prompt in turns]
        first, back = (1000 * statistics.median(part) for part in (waits[:conversations], waits[conversations:]))
        print(f"{name}: first token in {first:.0f} ms at first, and in {back:.0f} ms on return", flush=True)


async def prefill_decode(http: aiohttp.ClientSession, model: str) -> None:
    async def measure(name: str, url: str) -> list[list[int]]:
        gaps: list[float] = []
        stream = asyncio.create_task(record_gaps(http, url, gaps))
        await asyncio.sleep(1)
        started = time.monotonic()
        outputs = [[token async for token in tokens(http, url, random_prompt(2000, seed), 8)] for seed in range(4)]
        stream.cancel()
        each = (time.monotonic() - started) / len(outputs)
        median, mean, most = (1000 * summary(gaps) for summary in (statistics.median, statistics.fmean, max))
        print(f"{name}: gaps of {median:.0f} ms (median), {mean:.0f} (mean), {most:.0f} (most); {each:.1f} s a prompt")
        return outputs

    with serving(model) as server:
        together = await measure("one server on all cores", server.url)
    os.environ["MESHSERVE_CLUSTER_SECRET"] = os.urandom(16).hex()
    cores = sorted(os.sched_getaffinity(0))
    with (
        serving(model, "--kv-transfer-config.kv_role", "kv_producer", core=cores[0]) as prefill,
        serving(model, "--kv-transfer-config.kv_role", "kv_consumer", core=cores[-1]) as decode,
        running([sys.executable, PROXY, "--prefill", prefill.url, "--decode", decode.url], probe="") as proxy,
    ):
        print("the same tokens:", await measure("two servers on a core each", proxy.url) == together)


async def main() -> None:
    parts = {"isolation": isolation, "kills": kills, "offload": offload, "prefill-decode": prefill_decode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
        await parts[arguments.part](http, arguments.model)  # type: ignore[operator]


if __name__ == "__main__":
    asyncio.run(main())
