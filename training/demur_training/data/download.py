"""Fetching CIFAR-10 once, into the user's cache."""

import os
from pathlib import Path

import pooch

from demur.core.errors import DataError

CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"


def download_cifar10() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "demur"
    url = os.environ.get("DEMUR_CIFAR10_URL") or CIFAR10_URL
    try:
        return Path(pooch.retrieve(url, f"md5:{CIFAR10_MD5}", "cifar-10-binary.tar.gz", cache))
    except (OSError, ValueError) as error:
        advice = "You can pass a copy's path instead."
        raise DataError(f"Downloading {url} failed ({error}). {advice}") from error
