"""Times the text layer: streaming clients, a second turn, embedding a file, and a soak.

The clients run on the same cores as the service. The paragraphs are those of Python's reference
manual and docstrings, and of the system's licences. Both embedders are timed from text to vectors,
with the model loaded, and ONNX Runtime gets the best of several batch sizes.
"""

import argparse
import asyncio
import contextlib
import json
import os
import pydoc_data.topics
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from common import (
    MESHC,
    Timing,
    cpu_name,
    interleave,
    ort_session,
    output_of,
    pinned,
    print_header,
    print_row,
)

sys.path.insert(0, str(MESHC.parent / "python"))
from meshc._text.encoder import Encoder
from meshc._text.hub import find_model
from meshc._text.language import Language

MINILM = "Xenova/all-MiniLM-L6-v2"
CLIENTS, NEW_TOKENS = 16, 64


def paragraphs(count: int) -> list[str]:
    pages = list(pydoc_data.topics.topics.values())
    pages += [path.read_text() for path in sorted(Path("/usr/share/common-licenses").iterdir())]
    for path in sorted(Path(statistics.__file__).parent.glob("[a-z]*.py")):
        pages += re.findall(r'^ *"""(.+?)"""$', path.read_text(errors="replace"), re.M | re.S)
    found = (" ".join(part.split()) for page in pages for part in re.split(r"\n\s*\n", page))
    texts = list(dict.fromkeys(text for text in found if text.count(" ") >= 8))
    return random.Random(0).sample(texts, count)


def once(milliseconds: float) -> Timing:
    return Timing(milliseconds, milliseconds)


@contextlib.contextmanager
def serving(model: Path) -> Iterator[tuple[str, int]]:
    """Its URL, and its process."""
    command = [str(MESHC), "serve", str(model), "--api=openai", "--port=0"]
    # A build's meshc-text takes the first python3 on the PATH.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


async def stream(
    client: aiohttp.ClientSession, url: str, body: dict[str, Any], *, leaves: bool = False
) -> tuple[str, float]:
    """The reply, and the seconds to its first piece."""
    start, first, pieces = time.perf_counter(), 0.0, []
    async with client.post(url, json={"stream": True, "temperature": 0} | body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                choice = json.loads(line[6:])["choices"][0]
                if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                    first = first or time.perf_counter() - start
                    pieces.append(piece)
                    if leaves:
                        response.close()
                        break
    return "".join(pieces), first


async def stream_all(url: str, bodies: list[dict[str, Any]]) -> list[tuple[str, float]]:
    async with aiohttp.ClientSession() as client:
        return await asyncio.gather(*(stream(client, url, body) for body in bodies))


def time_clients(model: Path, turns: int) -> None:
    tokenizer = Language(model).tokenizer
    rows = (ids[:16] for text in paragraphs(1000) if len(ids := tokenizer.encode(text).ids) > 16)
    sets = [[next(rows) for _ in range(CLIENTS)] for _ in range(turns + 1)]
    for_service, for_command = iter(sets), iter(sets)

    def command() -> Timing:
        with tempfile.NamedTemporaryFile("w") as file:
            for ids in next(for_command):
                line = {"ids": ids, "max_tokens": NEW_TOKENS, "ignore_end_tokens": True}
                print(json.dumps(line), file=file, flush=True)
            printed = output_of(MESHC, "generate", model, "--prompts", file.name, "--json")
        return once(max(json.loads(line)["ms"] for line in printed.splitlines()))

    def clients(url: str) -> Timing:
        common = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
        start = time.perf_counter()
        asyncio.run(stream_all(url, [common | {"prompt": ids} for ids in next(for_service)]))
        return once(1e3 * (time.perf_counter() - start))

    with serving(model) as (url, _):
        clients(f"{url}/completions")
        served = partial(clients, f"{url}/completions")
        timings = interleave({"command": command, "clients": served}, turns)
    print_header([f"{CLIENTS} sequences", "Best tokens/s", "Median", "Share of the best"])
    for name, t in timings.items():
        speeds = (f"{1e3 * CLIENTS * NEW_TOKENS / ms:.0f}" for ms in (t.best_ms, t.median_ms))
        print_row([name, *speeds, f"{timings['command'].best_ms / t.best_ms:.0%}"])


def time_turns(model: Path, turns: int) -> None:
    tokenizer, times = Language(model).tokenizer, []
    with serving(model) as (url, _):
        for turn in range(turns):
            ids = tokenizer.encode("\n".join(paragraphs(1000)[100 * turn :][:100])).ids[:2000]
            messages, seconds = [], []
            for text in tokenizer.decode(ids), "Say that again, in one sentence.":
                messages.append({"role": "user", "content": text})
                body = {"messages": messages, "max_tokens": 32}
                [(reply, first)] = asyncio.run(stream_all(f"{url}/chat/completions", [body]))
                messages.append({"role": "assistant", "content": reply})
                seconds.append(first)
            times.append(seconds)
    print_header(["To the first token", "First turn, ms", "Second turn, ms", "Share"])
    for name, pick in ("best", min), ("median", statistics.median):
        first, second = (1e3 * pick(column) for column in zip(*times, strict=True))
        print_row([name, f"{first:.0f}", f"{second:.0f}", f"{second / first:.1%}"])


def time_embedding(turns: int) -> None:
    texts, path = paragraphs(2000), find_model(MINILM)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    session = ort_session(path, 2)
    results: dict[str, Any] = {}

    def peer(size: int) -> Timing:
        start, rows = time.perf_counter(), [e.ids for e in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([-len(row) for row in rows]), np.empty((len(rows), 384))
        for batch in np.split(order, range(size, len(rows), size)):
            ids = np.array([rows[i] + [0] * (len(rows[batch[0]]) - len(rows[i])) for i in batch])
            feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
            sums = ((ids > 0).astype(np.float32)[:, None] @ session.run(None, feed)[0])[:, 0]
            vectors[batch] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        results["peer"] = vectors
        return once(1e3 * (time.perf_counter() - start))

    def ours(ranks: int) -> Timing:
        options = argparse.Namespace(pooling="mean", normalize="on", max_length=256)
        with contextlib.closing(Encoder(path, options, [f"-n={ranks}"])) as encoder:
            encoder.measure_width()
            start = time.perf_counter()
            results["ours"] = encoder.embed([ids for ids, _ in encoder.tokenize(texts)])
            return once(1e3 * (time.perf_counter() - start))

    contenders = {f"ONNX Runtime, batches of {n}": partial(peer, n) for n in (8, 32)}
    contenders |= {f"meshc -n {n}": partial(ours, n) for n in (1, 2)}
    timings = interleave(contenders, turns)
    np.testing.assert_allclose(results["ours"], results["peer"], atol=1e-5)
    best = min(t.best_ms for name, t in timings.items() if name.startswith("ONNX"))
    print_header(["2,000 paragraphs", "Best s", "Median s", "Speed ratio"])
    for name, t in timings.items():
        print_row(
            [name, *(f"{x:.2f}" for x in (t.best_ms / 1e3, t.median_ms / 1e3, best / t.best_ms))]
        )


def resident_mib(pid: int) -> float:
    """Of a process and all that it has started."""
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return own + sum(
        resident_mib(int(child)) for path in lists for child in path.read_text().split()
    )


async def soak(url: str, pid: int, requests: int) -> None:
    """The prompts have clear answers, so that rounding cannot change them."""
    counts = [" ".join(f"{i}," for i in range(first, first + 8)) for first in range(1, 41)]
    bodies = [{"prompt": text, "max_tokens": 4} for text in counts]
    route, numbers, wrong, memory = f"{url}/completions", iter(range(requests)), [], []
    async with aiohttp.ClientSession() as client:
        alone = [(await stream(client, route, body))[0] for body in bodies]

        async def work() -> None:
            for i in numbers:
                body = bodies[which := i // 10 % len(bodies) if i % 2 else i * 7 // 3 % len(bodies)]
                if i % 10 == 3:
                    async with client.post(route, data=json.dumps(body)[: i % 30]) as response:
                        wrong.append(response.status != 400)
                elif i % 10 == 7:
                    endless = body | {"max_tokens": 1000, "ignore_eos": True}
                    await stream(client, route, endless, leaves=True)
                else:
                    wrong.append((await stream(client, route, body))[0] != alone[which])
                if (i + 1) % (requests // 4) == 0:
                    memory.append(f"{resident_mib(pid):.0f}")

        await asyncio.gather(*(work() for _ in range(CLIENTS)))
        await asyncio.sleep(1)
        metrics = await (await client.get(url.replace("/v1", "/metrics"))).text()
    pages = re.findall(r"^meshc_pages_in_use\S* (\d+)", metrics, re.M)
    print_header(["Requests", "Wrong answers", "MiB after each quarter", "Pages still in use"])
    print_row([requests, sum(wrong), ", ".join(memory), *pages])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["clients", "turns", "embed", "soak"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    print(cpu_name())
    with pinned(2):
        if options.only in (None, "clients"):
            time_clients(find_model(options.model), options.turns)
        if options.only in (None, "turns"):
            time_turns(find_model(options.model), options.turns)
        if options.only in (None, "embed"):
            time_embedding(options.turns)
        if options.only in (None, "soak"):
            with serving(find_model(options.model)) as (url, pid):
                asyncio.run(soak(url, pid, options.requests))


if __name__ == "__main__":
    main()
