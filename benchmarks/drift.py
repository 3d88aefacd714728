"""How rarely does the drift alarm cry wolf, and how soon does it see a real change?

Run from the top of the checkout:
    python -m benchmarks.drift           simulated scores
    python -m benchmarks.drift CIFAR     the CIFAR-10 test images, through a real server
"""

import io
import sys
import time

import httpx
import numpy as np
from PIL import Image

import demur
from demur.monitor.drift import Detector, DriftState
from demur_training.data import Split, load_dataset
from demur_training.tasks.classification.figures import add_noise
from demur_training.tasks.reading import open_source
from tests.support.review import ok, send_many
from tests.support.server import serving
from tests.support.simulated_traffic import calibrate, traffic

CALIBRATIONS = 40
CLEAN_IMAGES = 100_000
SHIFTS = (0.5, 1)
SHIFTED_IMAGES = 3_000
NOISE_VARIANCE = 0.02
NOISY_IMAGES = 300


def simulate():
    chance = np.random.default_rng(0)
    for size in (200, 1_000, 5_000):
        false_alarms, delays = 0, {shift: [] for shift in SHIFTS}
        for _ in range(CALIBRATIONS):
            detector, state = Detector(calibrate(chance, size)), DriftState()
            news = detector.observe(state, traffic(chance, CLEAN_IMAGES))
            false_alarms += sum(alarm.cleared_at is None for alarm in news)
            for shift in SHIFTS:
                changed = traffic(chance, SHIFTED_IMAGES, shift)
                news = detector.observe(state.model_copy(deep=True), changed)
                delays[shift].append(news[0].image - CLEAN_IMAGES if news else np.inf)
        print(f"calibrated on {size:,}: {false_alarms} false alarms", end=" ")
        print(f"in {CALIBRATIONS * CLEAN_IMAGES:,} images")
        for shift, found in delays.items():
            print(f"  shift of {shift} sd: median {np.median(found):.0f}, most {max(found)} images")


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def watch(client, images):
    """The policy's figures, once these images are in them."""

    def figures():
        return next(iter(ok(client.get("/v1/stats"))["policies"]), {"drift": {"images": 0}})

    goal = figures()["drift"]["images"] + len(images)
    for start in range(0, len(images), 100):
        send_many(client, [png(pixels) for pixels in images[start : start + 100]])
    while figures()["drift"]["images"] < goal:
        time.sleep(0.1)
    return figures()


def cifar(folder):
    preprocessing = demur.load("cifar10").bundle.manifest.preprocessing
    dataset = load_dataset(open_source(folder), preprocessing)
    clean = dataset.pixels[dataset.given_splits == Split.TEST]
    noisy = add_noise(clean[:NOISY_IMAGES], NOISE_VARIANCE, np.random.default_rng(0))
    with serving() as server, httpx.Client(base_url=server.url, timeout=120) as client:
        before, after = watch(client, clean), watch(client, noisy)
    drift = before["drift"]
    print(f"{before['model']}, {before['policy']}: calibration referred", end=" ")
    print(f"{drift['expected_referral_rate']:.1%}")
    print(f"{len(clean):,} clean: {before['referred']:,} referred, {len(drift['alarms'])} alarms")
    print(f"{len(noisy)} noisy: {after['referred'] - before['referred']} referred")
    for alarm in after["drift"]["alarms"]:
        print(f"  {alarm['signal']} at noisy image {alarm['image'] - len(clean)}")
    sys.exit(bool(drift["alarms"]) or not after["drift"]["alarm"])


if __name__ == "__main__":
    cifar(sys.argv[1]) if sys.argv[1:] else simulate()
