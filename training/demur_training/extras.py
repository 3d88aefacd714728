"""Naming the extra that is missing, instead of failing on an import."""

from importlib.util import find_spec

from demur.core.errors import DemurError

TORCH = ("torch", "onnxscript")
MODULES = {
    "train": TORCH,
    "hf": ("transformers", *TORCH),
    "timm": ("timm", *TORCH),
    "parquet": ("pyarrow",),
}


def require_extra(extra: str) -> None:
    missing = [name for name in MODULES[extra] if find_spec(name) is None]
    if missing:
        raise DemurError(
            f"This needs {missing[0]}, from Demur's '{extra}' extra: "
            f'run pip install ".[{extra}]" in its checkout.',
            code="missing_extra",
        )
