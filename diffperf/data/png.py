"""PNG checksums, and a fast path for plain PNGs. `Image.open` takes three times as long as decoding a small one."""

import struct
import zlib
from contextlib import suppress

from PIL import Image

from diffperf.data import limits

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# By the last five bytes of IHDR: 8 bits, grey or RGB, and no interlacing.
_PLAIN_MODES = {b"\x08\x00\x00\x00\x00": "L", b"\x08\x02\x00\x00\x00": "RGB"}
# None of these holds transparency, an orientation or further frames.
_PLAIN_CHUNKS = {b"IDAT", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"tIME", b"bKGD"}


def read_chunks(content: bytes) -> list[tuple[bytes, memoryview]]:
    """Return the (type, data) chunks before IEND, or none if `content` is not a PNG.

    Raises:
        OSError: A CRC is wrong. Pillow's decoder does not check those of the pixel data.
    """
    if not content.startswith(_SIGNATURE):
        return []
    chunks, offset, view = [], len(_SIGNATURE), memoryview(content)
    while (kind := content[offset + 4 : offset + 8]) != b"IEND":
        end = offset + 8 + int.from_bytes(content[offset : offset + 4])
        if content[end : end + 4] != zlib.crc32(view[offset + 4 : end]).to_bytes(4):
            raise OSError(f"wrong checksum in the PNG chunk {kind!r} at byte {offset}")
        chunks.append((kind, view[offset + 8 : end]))
        offset = end + 4
    return chunks


def decode_plain(chunks: list[tuple[bytes, memoryview]]) -> Image.Image | None:
    """Pass the pixel data of an 8-bit grey or RGB PNG to Pillow's decoder. Return None for any other file."""
    match chunks:
        case [(b"IHDR", header), *others] if all(kind in _PLAIN_CHUNKS for kind, _ in others):
            if mode := _PLAIN_MODES.get(bytes(header[8:])):
                width, height = struct.unpack_from(">2I", header)
                if 0 < width * height <= limits.PIXELS:
                    with suppress(ValueError):  # `Image.open` will report the damage.
                        compressed = b"".join(data for kind, data in others if kind == b"IDAT")
                        return Image.frombytes(mode, (width, height), compressed, "zip", mode)
    return None
