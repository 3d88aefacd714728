"""How far an imported model's probabilities are from its library's own, on photographs.

Usage: hub_models.py STORE hf:NAME|timm:NAME ...

Each model is imported into STORE with `--draws none`, unless its bundle is there already.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

import demur
from demur.http.rendering import STATIC


def run_import(name, out, draws):
    """Return the command's processor seconds, and its peak memory in GB on Linux."""
    command = [sys.executable, "-m", "demur", "import", name, "--out", out, "--draws", draws]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{name} could not be imported.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def photographs(folder):
    """Six photographs as they are, and each as four more JPEG files."""
    import sklearn.datasets

    originals = sorted((STATIC / "samples").glob("*.jpg"))
    originals += sorted((Path(sklearn.datasets.__file__).parent / "images").glob("*.jpg"))
    files, rng = list(originals), np.random.default_rng(0)
    for original in originals:
        image = Image.open(original)
        for size, orientation in (
            ((4032, 3024), 1),
            ((3001, 1999), 6),
            ((767, 1365), 1),
            ((201, 157), 1),
        ):
            # Grain gives an enlarged picture the detail that a decoder's short cuts would lose.
            pixels = np.asarray(ImageOps.fit(image.convert("RGB"), size), dtype=np.int16)
            pixels = (pixels + rng.integers(-8, 9, pixels.shape, dtype=np.int16)).clip(0, 255)
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            files.append(folder / f"{original.stem}-{size[0]}.jpg")
            Image.fromarray(pixels.astype(np.uint8)).save(files[-1], quality=90, exif=exif)
    return files


def own_models(name):
    """By label, each way in which the library itself gets from an image to logits."""
    library, _, name = name.partition(":")
    if library == "timm":
        import timm

        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return {"timm": lambda image: model(transform(image)[None])}

    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()

    def with_backend(backend):
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)
        return lambda image: model(**processor(image, return_tensors="pt")).logits

    backends = ["pil", "torchvision"] if transformers.utils.is_torchvision_available() else ["pil"]
    return {f"transformers ({backend})": with_backend(backend) for backend in backends}


def compare(name, bundle, files):
    import torch

    model = demur.load(bundle)
    served = np.array([list(model.predict(file).probabilities.values()) for file in files])
    for label, logits_of in own_models(name).items():
        images = (ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files)
        with torch.no_grad():
            own = torch.cat([logits_of(image) for image in images]).softmax(1).numpy()
        same = (served.argmax(1) == own.argmax(1)).sum()
        print(
            f"{name} against {label}: largest difference {np.abs(served - own).max():.1e}, "
            f"the same label for {same} of {len(files)}",
            flush=True,
        )


def main(store, *names):
    bundles = {name: Path(store, name.replace(":", "/").rpartition("/")[2]) for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        # First, while this process is small, since a child starts with its parent's peak.
        for name, bundle in bundles.items():
            if bundle.exists():
                continue
            seconds, peak = run_import(name, bundle, "none")
            # Dropout needs the last layer, and its mask is as wide as that layer's input.
            run_import(name, with_draws := Path(scratch, bundle.name), "dropout")
            masks = json.loads((with_draws / "manifest.json").read_bytes())["noise"]
            layer = f"{masks[0]['shape'][0]:,} inputs" if masks else "not found"
            print(f"{name}: {seconds:.0f} s, {peak:.2f} GB; last layer: {layer}", flush=True)
        files = photographs(Path(scratch))
        for name, bundle in bundles.items():
            compare(name, bundle, files)


if __name__ == "__main__":
    main(*sys.argv[1:])
