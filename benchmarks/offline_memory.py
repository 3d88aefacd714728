"""Peak memory and time of the heavy offline cases.

Usage: offline_memory.py dropconnect | evaluate CIFAR10 COUNT
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from demur_training.datasets import Split, open_source


def measure(title, *arguments):
    started = time.monotonic()
    # Started from a shell, since a fork would inherit this process's own peak.
    command = ["sh", "-c", '"$@" >/dev/null & echo $!; wait', "sh", sys.executable, "-m", "demur"]
    with subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE) as shell:
        status, peak = Path(f"/proc/{int(shell.stdout.readline())}/status"), 0
        while shell.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                peak = int(status.read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.05)
    print(f"{title}: {peak / 976.6:.0f} MB at the peak, {time.monotonic() - started:.0f} s")


def dropconnect(work):
    """The thesis's network with Gaussian DropConnect on every layer. Its weights do not matter."""
    from demur.images import Preprocessing
    from demur.web import STATIC
    from demur_training.exporting import export_network
    from demur_training.nets.lenet import lenet
    from demur_training.nets.parts import Normalise
    from demur_training.noise import Noise

    noise = Noise("gaussian-dropconnect", 0.5)
    network = lenet(Normalise([0.5] * 3, [0.25] * 3), 32, 10, noise, "conv1")
    probes = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    export_network(network, work, "0123456789", Preprocessing(width=32, height=32), probes)
    measure("DropConnect everywhere, T = 100", "predict", STATIC / "samples", "--model", work)


def evaluate(work, data, count):
    """The test images, each repeat shifted sideways so that none is a duplicate."""
    source = open_source(data)
    rows = np.flatnonzero(source.given_splits == Split.TEST)
    images, repeats = np.array([source.fetch(row) for row in rows]), int(count) // len(rows)
    np.savez(
        work / "set.npz",
        test_images=np.concatenate([np.roll(images, shift, 2) for shift in range(repeats)]),
        test_labels=np.tile(source.labels[rows], repeats),
    )
    measure(f"{int(count):,} images", "evaluate", "cifar10", work / "set.npz", "--out", work)


with tempfile.TemporaryDirectory() as folder:
    {"dropconnect": dropconnect, "evaluate": evaluate}[sys.argv[1]](Path(folder), *sys.argv[2:])
