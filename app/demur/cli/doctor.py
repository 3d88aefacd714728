"""`demur doctor`."""

import platform
from importlib.metadata import distributions

from demur.bundles.manifest import REFERENCE
from demur.cli.options import ModelStoreOption
from demur.core.errors import BundleError, DemurError, DeviceError
from demur.core.settings import read_settings
from demur.models.discovery import list_bundles
from demur.models.loading import open_predictor
from demur.models.version_record import open_in_service
from demur.runtime.session import usable_gpu
from demur.runtime.threads import usable_cores

RUNTIMES = ("onnxruntime", "onnxruntime-gpu")


def doctor(model_store: ModelStoreOption = None) -> None:
    """Try every bundle on the CPU and on CUDA, and say what works and why not."""
    settings = read_settings(model_store=model_store)
    versions = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    runtimes = [f"{name} {versions[name]}" for name in RUNTIMES if name in versions]
    python = platform.python_version()
    print(f"Demur {versions.get('demur')}, Python {python}, {', '.join(runtimes)}")
    if len(runtimes) > 1:
        print("These two overwrite each other: uninstall both, then install one of them again.")
    print(f"Threads: {settings.threads or usable_cores()}")
    devices = ["cpu"]
    try:
        print(f"CUDA: {usable_gpu(settings.gpu)}")
        devices.append("cuda")
    except DeviceError as error:
        print(error)

    bundles, usable = list_bundles(settings), set()
    for name, folder in bundles.items():
        for device in devices:
            try:
                bundle = open_in_service(folder)
                predictor = open_predictor(bundle, settings.model_copy(update={"device": device}))
            except DemurError as error:
                print(f"{name} on {device}: {error}")
                continue
            has_reference = REFERENCE in bundle.manifest.files
            checked = ", and matches its reference draws" if has_reference else ""
            print(f"{name} on {device}: works through {predictor.source.provider}{checked}.")
            usable.add(name)
    unusable = [name for name in bundles if name not in usable]
    if unusable:
        raise BundleError(f"No device can serve {', '.join(unusable)}.")
