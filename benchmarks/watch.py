"""Does `demur watch` lose or double an image when it is killed, and how soon is a new one sent?

Run from the top of the checkout: python -m benchmarks.watch kills|delay
"""

import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx

from demur import Client
from demur.watch.journal import Hashed, Journal
from demur.watch.pictures import sha256
from demur.watch.results import OWN_FOLDER
from demur.watch.sources import Folder
from tests.support.crashes import all_cases
from tests.support.postgres import free_port
from tests.support.review import eventually, ok
from tests.support.server import DEMUR, serving
from tests.support.toy import SURE, UNSURE, toy_bundle
from tests.support.watching import lines

FILES, KILLS, SERVICE_KILLS = 10_000, 20, 4
OLD_FILES, STARTS, NEW_FILES = 100_000, 3, 10


@contextmanager
def watching(folder, url):
    """Yield once the watcher says that it is watching, and then kill it."""
    command = [*DEMUR, "watch", folder / "in", "--url", url, "--out", folder / "out"]
    log = folder / "log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as watcher:
        try:
            eventually(lambda: "Watching" in log.read_text(), 120)
            yield
        finally:
            watcher.send_signal(signal.SIGKILL)


def written(folder):
    table = folder / "out/results.csv"
    return table.read_bytes().count(b"\n") - 1 if table.exists() else 0


def kills(folder):
    chance, port = random.Random(0), free_port()
    url, names = f"http://127.0.0.1:{port}", [f"{number}.png" for number in range(FILES)]

    def write_files():
        for number, name in enumerate(names):
            content = SURE if number % 4 else UNSURE
            with (folder / "in" / name).open("wb", buffering=0) as file:
                file.write(content[:40])
                time.sleep(1 if number % 500 == 0 else 0.003)
                file.write(content[40:])

    def start_service():
        service.close()
        arguments = ("--model-store", folder / "store", "--port", port)
        service.enter_context(serving(*arguments, DEMUR_DATA_DIR=str(folder / "data")))

    def wait_for(count):
        eventually(lambda: written(folder) >= count, 600)
        time.sleep(chance.uniform(0, 0.05))

    with ExitStack() as service:
        start_service()
        threading.Thread(target=write_files).start()
        for kill, count in enumerate(sorted(chance.sample(range(FILES - 100), KILLS))):
            with watching(folder, url):
                if kill % (KILLS // SERVICE_KILLS) == 0:
                    wait_for(written(folder) + 1)
                    start_service()
                wait_for(count)
        with watching(folder, url):
            wait_for(FILES)
            time.sleep(5)
        with httpx.Client(base_url=url, timeout=60) as client:
            counted = ok(client.get("/v1/stats"))["images"]
            cases = [case["reference"] for case in all_cases(client)]
        with Client(url) as client:
            answers = list(client.answers())

    results = lines(folder / "out")
    faults = 0
    for what, found, expected in (
        ("lines of results.csv", [line["name"] for line in results], names),
        ("JSON files", [path.stem for path in (folder / "out/results").iterdir()], names),
        ("the service's answers", [answer.reference for answer in answers], names),
        ("the service's cases", cases, names[::4]),
        ("ids of replies", [line["id"] for line in results], [answer.id for answer in answers]),
    ):
        lost, doubled = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
        print(f"{what}: {len(found):,}, with {lost.total()} lost and {doubled.total()} doubled")
        faults += lost.total() + doubled.total()
    print(f"After {KILLS} kills and {SERVICE_KILLS} of its own, the service counts {counted:,}.")
    return faults + abs(counted - FILES)


def delay(folder):
    for number in range(OLD_FILES):
        (folder / "in" / f"old-{number}.png").write_bytes(SURE)

    def add_file():
        """Return its result's path."""
        name = f"new-{time.time_ns()}.png"
        (folder / "in" / name).write_bytes(SURE)
        return folder / "out/results" / f"{name}.json"

    def seconds_until(result, started):
        eventually(result.exists, 30)
        return time.monotonic() - started

    def time_a_new_file():
        return seconds_until(add_file(), time.monotonic())

    def report(what, seconds):
        print(f"{what}: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")

    def measure(url):
        first, later = [], []
        for _ in range(STARTS):
            with watching(folder, url):
                first.append(time_a_new_file())
                later += [time_a_new_file() for _ in range(NEW_FILES)]
        report("  a file that comes as the watcher says that it is watching", first)
        report("  later ones", later)

    with serving("--model-store", folder / "store") as server:
        print(f"{OLD_FILES:,} old files that are still to be sent")
        measure(server.url)
        print(f"{OLD_FILES:,} old files that have been sent")
        enter_as_sent(folder)
        measure(server.url)
        waited = []
        for _ in range(STARTS):
            result, started = add_file(), time.monotonic()
            with watching(folder, server.url):
                waited.append(seconds_until(result, started))
        report("  a file that came while it was stopped, from the command's start", waited)
    return 0


def enter_as_sent(folder):
    """Sending them all would take a quarter of an hour."""
    shutil.rmtree(folder / "out")
    (folder / "out" / OWN_FOLDER).mkdir(parents=True)
    with closing(Journal(folder / "out" / OWN_FOLDER)) as journal, journal.changing():
        for entry in Folder(folder / "in").list():
            journal.add_file(Hashed(entry, sha256(entry.name.encode())), answered=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in").mkdir()
        toy_bundle(folder / "store/colours")
        sys.exit({"kills": kills, "delay": delay}[sys.argv[1]](folder) > 0)


if __name__ == "__main__":
    main()
