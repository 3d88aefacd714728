"""Peak memory and time of the heavy offline cases.

Usage: offline_memory.py dropconnect | evaluate CIFAR10 | scaling
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch import nn

from demur.http.rendering import STATIC
from demur.images import Preprocessing
from demur_training.data.arrays import CLASSES
from demur_training.networks.exporting import export_network
from demur_training.networks.layers import Noise, Normalise
from demur_training.networks.lenet import lenet


def measure(title, *arguments):
    started = time.monotonic()
    # Started from a shell, since a fork would inherit this process's own peak.
    command = [
        "sh",
        "-c",
        '"$@" >/dev/null & echo $!; wait $!',
        "sh",
        sys.executable,
        "-m",
        "demur",
    ]
    with subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE) as shell:
        status, peak = Path(f"/proc/{int(shell.stdout.readline())}/status"), 0
        while shell.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                peak = int(status.read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.05)
    assert shell.returncode == 0
    print(f"{title}: {peak / 976.6:.0f} MB at the peak, {time.monotonic() - started:.0f} s")


def exported(network, work):
    probes = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    export_network(network, work, CLASSES, Preprocessing(width=32, height=32), probes)
    return work


def dropconnect(work):
    """The thesis's network with Gaussian DropConnect on every layer. Its weights do not matter."""
    noise = Noise("gaussian-dropconnect", 0.5)
    bundle = exported(lenet(Normalise([0.5] * 3, [0.25] * 3), 32, 10, noise, "conv1"), work)
    measure("DropConnect everywhere, T = 100", "predict", STATIC / "samples", "--model", bundle)


def evaluate(work, data):
    measure("cifar10 on its test split", "evaluate", "cifar10", data, "--out", work)


def scaling(work):
    """A network so cheap that it cannot hide what else grows with the number of images."""
    layers = nn.AvgPool2d(8), nn.Flatten(), nn.Dropout(), nn.Linear(48, 10)
    bundle, generator = exported(nn.Sequential(*layers), work), np.random.default_rng(0)
    for count in (10_000, 100_000):
        images = generator.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        np.savez(work / "set.npz", test_images=images, test_labels=np.arange(count) % 10)
        measure(f"{count:,} images", "evaluate", bundle, work / "set.npz", "--out", work / "report")


with tempfile.TemporaryDirectory() as folder:
    cases = {"dropconnect": dropconnect, "evaluate": evaluate, "scaling": scaling}
    cases[sys.argv[1]](Path(folder), *sys.argv[2:])
