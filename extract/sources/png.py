"""Drop the metadata that makes Pillow refuse a PNG, without raising its limit for the whole process."""

import struct
import zlib

from PIL import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COMPRESSED = (b"iCCP", b"zTXt", b"iTXt")


def without_large_metadata(data: bytes) -> bytes:
    kept = [SIGNATURE]
    start = len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        stop = start + 12 + length  # With its length, its kind and its checksum.
        if kind not in _COMPRESSED or not _is_too_large(kind, data[start + 8 : stop - 4]):
            kept.append(data[start:stop])
        start = stop
    return b"".join(kept)


def _is_too_large(kind: bytes, body: bytes) -> bool:
    after_name = body.partition(b"\0")[2]
    # iTXt has a flag, a method, a language and a translated name before its text; the others only a method.
    stream = after_name[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else after_name[1:]
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(stream, limit)) >= limit
    except zlib.error:
        return False
