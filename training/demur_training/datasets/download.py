"""Fetching CIFAR-10 once, into the user's cache."""

import hashlib
import os
from pathlib import Path

import httpx

from demur.errors import DataError
from demur.files import replacing
from demur_training.progress import progress, say

CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
CHUNK = 2**20


def download_cifar10() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "demur"
    url = os.environ.get("DEMUR_CIFAR10_URL") or CIFAR10_URL
    return download(url, cache / "cifar-10-binary.tar.gz", CIFAR10_MD5)


def download(url: str, target: Path, md5: str) -> Path:
    if target.exists():
        with target.open("rb") as cached:
            if hashlib.file_digest(cached, _md5).hexdigest() == md5:
                return target
    say(f"Downloading {url}")
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = _md5()
    try:
        with (
            httpx.stream("GET", url, follow_redirects=True, timeout=60) as response,
            replacing(target) as file,
        ):
            if response.is_error:
                raise DataError(f"Downloading {url} failed with status {response.status_code}.")
            chunks = int(response.headers.get("content-length", 0)) // CHUNK or None
            for chunk in progress(response.iter_bytes(CHUNK), "Downloading", chunks):
                digest.update(chunk)
                file.write(chunk)
            if digest.hexdigest() != md5:
                raise DataError(f"{url} has MD5 {digest.hexdigest()}, not {md5}; it was not kept.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise DataError(
            f"Downloading {url} failed: {error}. You can pass a copy's path instead."
        ) from error
    return target


def _md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)
