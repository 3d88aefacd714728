"""`demur doctor`."""

import platform
from importlib.metadata import distributions

from demur.bundles.bundle import Bundle
from demur.bundles.discovery import list_bundles
from demur.bundles.manifest import REFERENCE
from demur.cli.options import ModelStoreOption
from demur.errors import BundleError, DemurError
from demur.registry.loading import open_predictor
from demur.runtime.threads import usable_cores
from demur.settings import read_settings


def doctor(model_store: ModelStoreOption = None) -> None:
    """Try every bundle on the CPU and on CUDA, and say what works and why not."""
    settings = read_settings(model_store=model_store)
    versions = {
        package.name.lower().replace("_", "-"): package.version for package in distributions()
    }
    runtimes = [
        f"{name} {versions[name]}"
        for name in ("onnxruntime", "onnxruntime-gpu")
        if name in versions
    ]
    print(
        f"Demur {versions.get('demur')}, Python {platform.python_version()}, {', '.join(runtimes)}"
    )
    if len(runtimes) > 1:
        print("These two overwrite each other: uninstall both, then install one of them again.")
    print(f"Threads: {settings.threads or usable_cores()}")

    unusable = []
    for name, folder in list_bundles(settings).items():
        works = False
        for device in ("cpu", "cuda"):
            try:
                bundle = Bundle.open(folder)
                predictor = open_predictor(bundle, settings.model_copy(update={"device": device}))
            except DemurError as error:
                print(f"{name} on {device}: {error}")
                continue
            checked = ", and matches its reference draws" * (REFERENCE in bundle.manifest.files)
            print(f"{name} on {device}: works through {predictor.source.provider}{checked}.")
            works = True
        if not works:
            unusable.append(name)
    if unusable:
        raise BundleError(f"No device can serve {', '.join(unusable)}.")
