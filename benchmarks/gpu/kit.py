"""Packs what `scripts/check-gpu` needs on a machine that has CUDA and torch, and no network."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.kernels import keep_kernels

ROOT = Path(__file__).parents[2]
NAME = "demur-gpu-kit"
MOST_BYTES = 64 * 2**20
# Beside Demur's own requirements. With torch, it makes up the `train` extra.
FURTHER_PACKAGES = ("onnxscript",)
SOURCES = ("scripts/check-gpu", "benchmarks/gpu/*.py", "benchmarks/speed/*.py", "LICENSE*")
PLATFORMS = (*(f"manylinux_2_{n}_x86_64" for n in range(28, 4, -1)), "manylinux2014_x86_64")
# The installed files that the check never opens, by how their paths start.
UNUSED = (
    r"(sympy|mpmath|isympy)",  # These come with torch.
    r"(bin|share|psycopg|python_calamine|tzdata|uvloop|websockets|watchfiles|greenlet)",
    r"(fontTools/(?!__init__|agl|misc)|contourpy|mpl_toolkits/(?!mplot3d))",
    r"demur/model_store/(?!cifar10/)",
    r"demur/model_store/.*/(report\.html|fingerprints\.npz)",
    r"fastapi_offline/static/.*\.js",
    r"imagecodecs/_(?!png\.|shared|imagecodecs).*\.so",
    r"matplotlib/mpl-data/(?!matplotlibrc|stylelib|fonts/ttf/DejaVuSans\.ttf)",
    r"matplotlib/backends/(web_backend|_tkagg)",
    r"numpy/(distutils|_core/(include/|lib/|_simd\.)|random/lib/)",
    r"onnx/backend/",
    r"onnxruntime/(transformers/|capi/libonnxruntime(\.so|_providers_tensorrt))",
    r"PIL/_(avif|imagingft|imagingtk)\.",
    r"pygments/lexers/(?!__init__|_mapping|python)",
    r"scipy/(stats|signal|integrate|interpolate|io|odr|fftpack|datasets)/",
    r"sqlalchemy/(testing|dialects/(mssql|mysql|oracle))/",
    r".*/(tests|sboms)/",
    r".*(\.(pyi|pyx|pxd|c|cc|cpp|h|proto|proto3)|/RECORD)$",
)


def is_unused(path):
    return any(re.match(pattern, path.as_posix()) for pattern in UNUSED)


def install(packages, python):
    options = [
        "--quiet",
        "--no-compile",
        "--no-warn-conflicts",
        "--only-binary",
        ":all:",
        "--python-version",
        python,
    ]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    options += ["--constraint", ROOT / "constraints.txt", "--target", packages]
    if subprocess.call([sys.executable, "-m", "pip", "install", *options, ROOT, *FURTHER_PACKAGES]):
        raise SystemExit(f"pip could not get the packages for Python {python}.")


def prune(packages):
    """Delete the unused files, and then the libraries of wheels that nothing links to any more."""
    for path in [path for path in packages.rglob("*") if path.is_file()]:
        if is_unused(path.relative_to(packages)):
            path.unlink()
    spare = set(packages.glob("*.libs/*"))
    linked = [path for path in packages.rglob("*.so") if path not in spare]
    for path in linked:
        headers = subprocess.check_output(["readelf", "--dynamic", path], text=True)
        needed = {library for library in spare if f"[{library.name}]" in headers}
        spare -= needed
        linked += needed
    for path in spare:
        path.unlink()
    # Python would take an empty folder for a package.
    subprocess.run(["find", packages, "-type", "d", "-empty", "-delete"], check=True)


def strip_debugging(packages):
    """Some wheels come with their debugging information, which takes a tenth of the kit."""
    for path in packages.rglob("*.so"):
        sections = subprocess.check_output(["readelf", "--sections", "--wide", path], text=True)
        if ".debug_info" in sections:
            subprocess.run(["strip", "--strip-debug", path], check=True)


def lay_out(kit, python, capability):
    install(kit / "packages", python)
    prune(kit / "packages")
    strip_debugging(kit / "packages")
    keep_kernels(kit / "packages/onnxruntime/capi/libonnxruntime_providers_cuda.so", capability)
    (kit / "python-version").write_text(f"{python}\n")
    for source in (path for pattern in SOURCES for path in ROOT.glob(pattern)):
        copy = kit / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)


def pack(kit, out):
    # Like files side by side compress best: NumPy and SciPy each bring a copy of OpenBLAS.
    files = sorted(filter(Path.is_file, kit.rglob("*")), key=lambda path: (path.suffix, path.name))
    listing = "\n".join(str(path.relative_to(kit.parent)) for path in files)
    archive = kit.with_suffix(".tar.xz")
    compress = "xz --block-size=400MiB --x86 --lzma2=dict=128MiB,nice=96"
    command = ["tar", "-I", compress, "-cf", archive, "-C", kit.parent, "--files-from", "-"]
    every_core = {"XZ_DEFAULTS": "--threads=0"} | os.environ
    subprocess.run(command, input=listing, text=True, env=every_core, check=True)
    size = archive.stat().st_size
    if size >= MOST_BYTES:
        raise SystemExit(
            f"The kit would take {size / 2**20:.1f} MiB, and must stay under "
            f"{MOST_BYTES / 2**20:g}. Add what it can spare to UNUSED in benchmarks/gpu/kit.py."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(archive, out)
    return size


def main():
    parser = argparse.ArgumentParser(prog="scripts/pack-gpu-kit", description=__doc__)
    parser.add_argument("python", help="That machine's version of Python, such as 3.12.")
    parser.add_argument("--capability", type=int, default=90, help="Default: 90, for an H100.")
    parser.add_argument("--out", type=Path, default=Path(f"dist/{NAME}.tar.xz"))
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"Give Python's version as two numbers, such as 3.12, not {arguments.python}.")
    for program in ("xz", "readelf", "strip"):
        if not shutil.which(program):
            parser.error(f"This needs the program {program}.")
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(Path(scratch, NAME), arguments.python, arguments.capability)
        size = pack(Path(scratch, NAME), arguments.out)
    print(f"{arguments.out} takes {size / 2**20:.1f} MiB. On the other machine, run:")
    print(f"python3 -m tarfile -e {arguments.out.name} && {NAME}/scripts/check-gpu")


if __name__ == "__main__":
    main()
