"""Uploads that a service must refuse, for a server on loopback."""

import io
import itertools
import select
import socket
import struct
import time
import zlib

import numpy as np
import tifffile

from tests.support.toy import picture

PATIENCE = 60
BLOCK = bytes(2**16)


def head(path="/v1/predict", **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{''.join(lines)}\r\n".encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def converse(port, start, rest=(), pause=0.0, *, deaf=False, patience=PATIENCE):
    """Send until the server answers, or if `deaf` until it hangs up. Returns the status, if any."""
    reply, deadline = b"", time.monotonic() + patience
    with socket.create_connection(("127.0.0.1", port), timeout=patience) as connection:
        try:
            connection.sendall(start)
            for piece in rest:
                assert time.monotonic() < deadline, "The server never ended the upload."
                if select.select([connection], [], [], pause)[0]:
                    received = connection.recv(65_536)
                    reply += received
                    if not (deaf and received):
                        break
                connection.sendall(piece)
            reply = reply or connection.recv(65_536)
        except ConnectionError:
            pass
    return int(reply.split()[1]) if reply else None


def png_bomb(side, depth=1, colour=0, rows=None):
    def part(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    packer, row = zlib.compressobj(), bytes(1 + side * depth * (4 if colour else 1) // 8)
    data = b"".join(packer.compress(row) for _ in range(rows or side)) + packer.flush()
    header = struct.pack(">IIBBBBB", side, side, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + part(b"IHDR", header) + part(b"IDAT", data) + part(b"IEND", b"")


def bombs():
    """Small files that stand for gigabytes of pixels."""
    jpeg, gif, tiff = (
        bytearray(picture("red", "JPEG")),
        bytearray(picture("red", "GIF")),
        io.BytesIO(),
    )
    size = jpeg.index(b"\xff\xc0")
    jpeg[size + 1], jpeg[size + 5 : size + 9] = 0xC2, struct.pack(">HH", 65_000, 65_000)
    gif[6:10] = struct.pack("<HH", 65_000, 65_000)
    tiles = itertools.repeat(zlib.compress(bytes(2 * 2_048**2)), 16**2)
    layout = {"shape": (32_768, 32_768), "dtype": np.uint16, "tile": (2_048, 2_048)}
    tifffile.imwrite(tiff, tiles, compression="zlib", **layout)
    return {
        "PNG": png_bomb(16_000),
        "JPEG": bytes(jpeg),
        "GIF": bytes(gif),
        "TIFF": tiff.getvalue(),
    }


def scenarios():
    """By name: the status to expect, None for a closed connection, and how to call `converse`."""
    endless, drip = itertools.repeat(chunk(BLOCK)), itertools.repeat(b"x")
    chunked = head(Transfer_Encoding="chunked")
    form = head(
        "/v1/predict/batch",
        Transfer_Encoding="chunked",
        Content_Type="multipart/form-data; boundary=b",
    ) + chunk(b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n')
    letters, unfinished = itertools.repeat(b"x" * 2**16), head()[:-2] + b"X-More: "
    found = {
        "declares 10 GB": (413, {"start": head(Content_Length=10**10)}),
        "endless chunks": (413, {"start": chunked, "rest": endless}),
        "endless form": (413, {"start": form, "rest": endless}),
        "endless, and deaf to the refusal": (
            413,
            {"start": head(Content_Length=10**12), "rest": letters, "pause": 0.01, "deaf": True},
        ),
        "endless header": (None, {"start": unfinished, "rest": letters}),
        "endless trailer": (None, {"start": chunked + b"0\r\nX-More: ", "rest": letters}),
        "stalled body": (408, {"start": head(Content_Length=10**5) + BLOCK}),
        "trickling body": (408, {"start": head(Content_Length=10**5), "rest": drip, "pause": 0.1}),
        "trickling header": (None, {"start": unfinished, "rest": drip, "pause": 0.1}),
    }
    for kind, file in bombs().items():
        found[f"{kind} bomb"] = (413, {"start": head(Content_Length=len(file)) + file})
    return found
