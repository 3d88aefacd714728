"""The offline package. `export` and `add_dropout` are public; every module is private."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from demur_training.make.exporting import add_dropout, export

__all__ = ["add_dropout", "export"]


def __getattr__(name: str) -> Any:
    # Late, so that calibration and evaluation work without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from demur_training.extras import require_extra

    require_extra("train")
    from demur_training.make import exporting as own_networks

    return getattr(own_networks, name)
