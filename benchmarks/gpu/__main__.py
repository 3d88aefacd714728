"""Checks every task and source of draws on a GPU against the CPU, and times two models there."""

import argparse
import io
import os
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu.comparing import compare
from benchmarks.gpu.material import write_discs
from benchmarks.gpu.models import MODELS, made
from benchmarks.gpu.serving import check_serving, check_unloading
from benchmarks.gpu.timings import TIMINGS
from benchmarks.speed.timing import table
from demur.core.errors import DeviceError
from demur.core.settings import Settings
from demur.runtime.session import load_onnxruntime, usable_gpu
from demur_training.networks.devices import choose_device

SERVICE = {"serving": check_serving, "unloading": check_unloading}
# The figures come first, in case time runs out.
PARTS = (*TIMINGS, *SERVICE, *MODELS)


def check(name, work, settings):
    if name in TIMINGS:
        return f"Timed.\n\n{table(TIMINGS[name](work, settings))}\n"
    if name in SERVICE:
        return SERVICE[name](work, settings)
    bundle = made(name, work, settings.device)
    try:
        return compare(bundle, settings)
    except DeviceError as error:
        if name == "int8" and error.code == "reference_mismatch":
            return "Refused, since this device does not reproduce it."
        raise


def main(words=None):
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="Let the CPU play the GPU's part.")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART")
    parser.add_argument("--minutes", type=float, default=9, help="Begin no part after this many.")
    arguments = parser.parse_args(words)
    deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.stand_in:
        settings = Settings(device="cpu", as_on_gpu=True)
        print("The CPU stands in for the GPU, so this proves nothing about one.")
    else:
        settings = Settings(device="cuda")
        try:
            print(f"{usable_gpu(settings.gpu)}; torch trains on {choose_device('cuda')}.")
        except DeviceError as error:
            return f"{error} To try this command without a GPU, add --stand-in."

    print(f"ONNX Runtime {load_onnxruntime().__version__}, torch {version('torch')}.")
    failed, late = [], []
    with tempfile.TemporaryDirectory() as scratch:
        write_discs(work := Path(scratch))
        for name in arguments.only or PARTS:
            if time.monotonic() > deadline:
                late.append(name)
                continue
            started, said = time.monotonic(), io.StringIO()
            try:
                with redirect_stdout(said), redirect_stderr(said):
                    outcome = f"ok. {check(name, work, settings)}"
            except Exception as error:  # One run should find every fault.
                failed.append(name)
                outcome = f"FAILED. {error!r}\n{said.getvalue()[-1_500:]}"
            print(f"{name} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    sentences = [f"Failed: {', '.join(failed)}."] * bool(failed)
    sentences += [f"Time ran out. For the rest, add --only {' '.join(late)}"] * bool(late)
    return " ".join(sentences) or None


if __name__ == "__main__":
    os.environ["DEMUR_WRITE_REPORTS"] = "false"
    sys.exit(main())
