"""Checks every task and source of draws on a GPU against the CPU, and times two models there."""

import argparse
import io
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.gpu.comparing import compare
from benchmarks.gpu.material import write_discs
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.serving import check_serving
from benchmarks.gpu.timings import TIMINGS
from benchmarks.speed.timing import table
from demur.core.errors import DeviceError
from demur.core.settings import Settings
from demur.runtime.session import usable_gpu
from demur_training.networks.devices import choose_device

PARTS = (*MODELS, "serving", *TIMINGS)


def check(name, work, settings):
    if name == "serving":
        return check_serving(work, settings)
    bundle = MODELS[name](work, work / name, settings.device)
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
    arguments = parser.parse_args(words)
    if arguments.stand_in:
        settings = Settings(device="cpu", as_on_gpu=True)
        print("The CPU stands in for the GPU, so this proves nothing about one.")
    else:
        settings = Settings(device="cuda")
        try:
            print(f"{usable_gpu(settings.gpu)}; torch trains on {choose_device('cuda')}.")
        except DeviceError as error:
            return f"{error} To try this command without a GPU, add --stand-in."

    rows, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        write_discs(work := Path(scratch))
        for name in arguments.only or PARTS:
            started, said = time.monotonic(), io.StringIO()
            try:
                with redirect_stdout(said), redirect_stderr(said):
                    rows += TIMINGS[name](work, settings) if name in TIMINGS else []
                    outcome = f"ok. {'Timed.' if name in TIMINGS else check(name, work, settings)}"
            except Exception as error:  # One run should find every fault.
                failed.append(name)
                outcome = f"FAILED. {error!r}\n{said.getvalue()[-1_500:]}"
            print(f"{name} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    if rows:
        print(f"\n{table(rows)}")
    return f"Failed: {', '.join(failed)}." if failed else None


if __name__ == "__main__":
    sys.exit(main())
