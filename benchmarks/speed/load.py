"""A load generator for loopback: each client keeps one connection and one request in flight."""

import asyncio
import io
import itertools
import re
import time

import numpy as np
from PIL import Image


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def jpeg(pixels, side):
    """Enlarged, and given a sensor's grain so that it is as hard to decode as a photograph."""
    smooth = np.asarray(Image.fromarray(pixels).resize(side, Image.Resampling.BICUBIC))
    grain = np.random.default_rng(0).normal(0, 4, (*smooth.shape[:2], 1))
    buffer = io.BytesIO()
    Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def request(path, body, content_type):
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def drive(port, requests, clients, seconds, most=10**6):
    """Return the replies a second, each one's latency, and the last reply's body."""
    latencies, last = [], b""
    supply = itertools.islice(itertools.cycle(requests), most)

    async def client():
        nonlocal last
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            for message in supply:
                sent = time.perf_counter()
                writer.write(message)
                head = await reader.readuntil(b"\r\n\r\n")
                last = await reader.readexactly(
                    int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                )
                assert head.startswith(b"HTTP/1.1 200"), head + last
                latencies.append(time.perf_counter() - sent)
                if time.perf_counter() - started > seconds:
                    break
        finally:
            writer.close()

    async def everyone():
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), seconds + 60)

    started = time.perf_counter()
    asyncio.run(everyone())
    return len(latencies) / (time.perf_counter() - started), latencies, last
