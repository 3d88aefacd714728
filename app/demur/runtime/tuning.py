"""How much work one run of a graph takes on, for each kind of device."""

from dataclasses import dataclass, replace

from demur.core.settings import Settings
from demur.images import Preprocessing


@dataclass(frozen=True)
class Tuning:
    # The most images and pixels that one run of the trunk takes.
    images: int
    pixels: int
    # The most rows and bytes that one run of the head takes. A row is one draw of one image.
    rows: int
    row_bytes: int
    # The memory for masks that stay on the device between runs.
    cache_bytes: int
    # Whether to rewrite the head's convolutions and the trunk's softmax to cost a CPU less.
    cheaper_forms: bool
    # Whether to round batches up to a power of four, so that only a few shapes need planning.
    pad_batches: bool
    # Whether an image goes to the device as bytes, and large draws are summed up there.
    few_transfers: bool = False
    # Whether the runs of the start-up check are recorded as CUDA graphs.
    replays: bool = False

    def padded(self, count: int) -> int:
        """The size of the batch that holds `count` images."""
        size = 1 if self.pad_batches else count
        while size < count:
            size *= 4
        return size

    def largest_batch(self, most: int) -> int:
        """The largest batch, of at least one image, that padding does not push past `most`."""
        most = max(1, most)
        return most if self.padded(most) == most else self.padded(most) // 4


# Small runs stay in a CPU's caches, while a GPU needs large ones, and has cuDNN's own fast forms.
ON_CPU = Tuning(32, 2**17, 400, 2**27, 2**27, cheaper_forms=True, pad_batches=False)
ON_CUDA = Tuning(
    64, 2**22, 6_400, 2**30, 2**32, cheaper_forms=False, pad_batches=True, few_transfers=True
)


def tuning_for(settings: Settings, form: Preprocessing) -> Tuning:
    """`settings` name the device that is used, not `auto`."""
    if settings.device == "cpu" and not settings.as_on_gpu:
        return ON_CPU
    # A recording fixes the shapes of its run.
    return replace(ON_CUDA, replays=settings.cuda_graphs == "auto" and not form.takes_any_size)
