"""Making ONNX Runtime's CUDA provider compress well, by blanking the kernels that are not needed.

CUDA reads a kernel only when it is first launched, so the others may be zeros. The library keeps
its size and its addresses. This is for the check alone: never serve with the result.
"""

import re
import struct

from imagecodecs import zstd_decode

# A fat binary holds one source file's kernels, once for each kind of GPU. It starts with a magic
# number, its version, the length of this header, and the length of the rest.
FAT_BINARY = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", re.DOTALL)
# Of each entry: the lengths of its header, of its code with and without padding, and its GPU.
ENTRY = struct.Struct("<4xIQI8xI")
KERNEL_NAME = re.compile(rb"\.text\.(_Z\w+)")
# Operations beyond ONNX's own are for language models, except for the fused activations.
NOT_STANDARD = re.compile(rb"cutlass|3llm|7contrib")
ACTIVATION = b"_UnaryElementWise"


def _entries(library):
    """Yield the GPU of each entry, and where its code lies, with and without padding."""
    for found in list(FAT_BINARY.finditer(library)):
        place, end = found.end(), found.end() + int.from_bytes(found[1], "little")
        while place < end:
            header, padded, length, gpu = ENTRY.unpack_from(library, place)
            start, place = place + header, place + header + padded
            yield gpu, slice(start, place), slice(start, start + length)


def _is_needed(compressed):
    names = b" ".join(KERNEL_NAME.findall(zstd_decode(compressed)))
    return not NOT_STANDARD.search(names) or (ACTIVATION in names and b"cutlass" not in names)


def keep_kernels(path, capability):
    """Keep those of convolutional networks, on GPUs of that compute capability, such as 90."""
    library = bytearray(path.read_bytes())
    entries = list(_entries(library))
    known = sorted({gpu for gpu, _, _ in entries})
    if capability not in known:
        raise SystemExit(f"ONNX Runtime has kernels for {known}, and none for {capability}.")
    # Some files are compiled only for an earlier GPU of the same family, which this one can run.
    family = range(capability // 10 * 10, capability + 1)
    for gpu, padded, code in entries:
        if gpu not in family or not _is_needed(library[code]):
            library[padded] = bytes(padded.stop - padded.start)
    path.write_bytes(library)
