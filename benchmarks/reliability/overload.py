"""Usage: python -m benchmarks.reliability.overload [SECONDS]

Measures the capacity of a server on loopback, and offers it three times that. Requests go out on a
timetable, whether or not earlier ones have been answered.
"""

import asyncio
import re
import sys
import time
from collections import Counter
from statistics import median, quantiles

import httpx
import numpy as np

from benchmarks.speed.load import drive, png, request
from tests.support.processes import peak_megabytes
from tests.support.server import metric, serving

MOST_CONNECTIONS = 4_000


async def offer(port, messages, rate, seconds):
    statuses, latencies, idle, pending = Counter(), {200: [], 503: []}, [], set()

    async def send(message):
        started = time.perf_counter()
        # The server closes a connection that has been idle for long.
        while idle and started - idle[-1][2] > 5:
            idle.pop()[1].close()
        try:
            reader, writer, *_ = (
                idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            )
            writer.write(message)
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 120)
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        except (OSError, EOFError) as error:
            statuses[type(error).__name__] += 1
            return
        statuses[status := int(head.split()[1])] += 1
        latencies.setdefault(status, []).append(time.perf_counter() - started)
        idle.append((reader, writer, time.perf_counter()))

    start = time.perf_counter()
    for number in range(int(rate * seconds)):
        if (early := start + number / rate - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        if len(pending) >= MOST_CONNECTIONS:
            statuses["not sent"] += 1
            continue
        pending.add(task := asyncio.create_task(send(messages[number % len(messages)])))
        task.add_done_callback(pending.discard)
    ended = time.perf_counter()
    await asyncio.gather(*pending)
    for _, writer, _ in idle:
        writer.close()
    return statuses, latencies, time.perf_counter() - ended


def main(seconds="300"):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8)
    messages = [request("/v1/predict", png(image), "image/png") for image in pixels]
    with serving("--device", "cpu") as server:
        port = httpx.URL(server.url).port
        capacity, before, _ = drive(port, messages, 32, 8)
        alone = drive(port, messages, 1, 2)[1]
        print(f"Capacity {capacity:.0f} images/s; alone {median(alone) * 1e3:.1f} ms", flush=True)
        statuses, latencies, drain = asyncio.run(
            offer(port, messages, 3 * capacity, float(seconds))
        )
        print(f"{dict(statuses)}; the last reply came {drain:.1f} s after the last request")
        for status, times in latencies.items():
            if len(times) > 1:
                print(
                    f"{status}: p50 {median(times):.2f} s, p99 {quantiles(times, n=100)[-1]:.2f} s"
                )
        again = drive(port, messages, 1, 2)[1]
        capacity, after, _ = drive(port, messages, 32, 8)
        print(f"Afterwards {capacity:.0f} images/s; alone {median(again) * 1e3:.1f} ms")
        figures = httpx.get(f"{server.url}/metrics", timeout=60)
        answered = statuses[200] + sum(map(len, (before, alone, again, after)))
        referred, kept = (
            metric(figures, "images_total", decision="refer"),
            metric(figures, "review_cases"),
        )
        print(f"{answered} answered, {referred:.0f} referred, {kept:.0f} cases kept")
        print(f"Peak RSS {peak_megabytes(server.process.pid):.0f} MB")
        assert statuses.keys() == {200, 503}
        assert (referred, metric(figures, "backlog_images")) == (kept, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
