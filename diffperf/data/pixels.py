"""Decoding one image file to 8-bit pixels in display orientation. Sizes are (H, W) here, and (W, H) in Pillow."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.Image import Transpose

from diffperf.data import limits, png
from diffperf.data.dataset import Range

SUFFIXES = {"png", "jpg", "jpeg", "jpe", "jfif", "webp", "avif", "bmp", "gif", "tif", "tiff", "pbm", "pgm", "ppm"}
UNSUPPORTED_SUFFIXES = {"heic", "heif", "hif", "jxl", "jp2", "j2k", "exr", "hdr", "psd", "svg", "tga", "dcm", "pnm"}
UNSUPPORTED_SUFFIXES |= {"raw", "dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2"}
# The format is detected from the content, as files are often misnamed. Pillow's EPS reader would run a program.
_READERS = set(Image.registered_extensions().values())
_FORMATS = tuple(name for name in ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM") if name in _READERS)
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "WEBP": b""}  # Opening checks a WebP.
# The transposition for each EXIF orientation. Pillow's exif_transpose fails on some tags that cameras write.
_FLIPS = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM}
_AXIS_SWAPS = {5: Transpose.TRANSPOSE, 6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}
_TRANSPOSITIONS = _FLIPS | _AXIS_SWAPS
# A JPEG decodes faster at 1/2, 1/4 or 1/8 of its size. It is kept at least this many times the target size.
_DRAFT_MARGIN = 3


class Header(NamedTuple):
    size: tuple[int, int]
    is_grey: bool
    is_16_bit: bool


def read_header(stream: IO[bytes], tail: bytes) -> Header:
    """Return the header. The pixels are decoded only if the last bytes, `tail`, lack the format's end marker."""
    with _open_image(stream) as image:
        is_16_bit, ending = _is_16_bit(image), _ENDINGS.get(image.format or "")
        if ending is None or not tail.endswith(ending) or b"eXIf" in tail:  # A PNG's EXIF may follow its pixels.
            image.load()
        size = image.size if _get_orientation(image) in _AXIS_SWAPS else (image.height, image.width)
        return Header(size, _is_grey(image), is_16_bit)


def decode(content: bytes, resolution: tuple[int, int] | None = None, data_range: Range = ()) -> np.ndarray:
    """Return (1, H, W) or (3, H, W) uint8. `data_range` is that of 16-bit grey."""
    return decode_with_header(content, resolution, data_range)[0]


def decode_with_header(
    content: bytes, resolution: tuple[int, int] | None, data_range: Range
) -> tuple[np.ndarray, Header]:
    """Return the results of `decode` and `read_header` from one pass."""
    if plain := png.decode_plain(png.read_chunks(content)):
        return _resize_to_array(plain, resolution), Header(plain.size[::-1], plain.mode == "L", False)
    with _open_image(io.BytesIO(content)) as image:
        is_16_bit, stored_size = _is_16_bit(image), image.size
        if resolution:
            image.draft(None, (_DRAFT_MARGIN * max(resolution),) * 2)
        image.load()
        orientation = _get_orientation(image)
        pixels = _convert_loaded(image, orientation, resolution, data_range)
        size = stored_size if orientation in _AXIS_SWAPS else stored_size[::-1]
        return pixels, Header(size, len(pixels) == 1, is_16_bit)


def convert_image(image: Image.Image, resolution: tuple[int, int] | None, data_range: Range = ()) -> np.ndarray:
    """Return what `decode` would for the file that `image` was opened from."""
    image.load()
    return _convert_loaded(image, _get_orientation(image), resolution, data_range)


def _convert_loaded(
    image: Image.Image, orientation: int, resolution: tuple[int, int] | None, data_range: Range
) -> np.ndarray:
    image = _convert_to_grey_or_rgb(image, data_range)
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    return _resize_to_array(image, resolution)


def _resize_to_array(image: Image.Image, resolution: tuple[int, int] | None) -> np.ndarray:
    if resolution and resolution != (image.height, image.width):
        image = crop_and_resize(image, resolution)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1).transpose(2, 0, 1)


def _crop_centre(image: Image.Image, resolution: tuple[int, int]) -> Image.Image:
    height, width = resolution
    scale = min(image.height / height, image.width / width)
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (image.height - rows) // 2, (image.width - columns) // 2
    return image.crop((left, top, left + columns, top + rows))


def crop_and_resize(image: Image.Image, resolution: tuple[int, int]) -> Image.Image:
    """Crop the centre, in whole pixels, to the aspect ratio of `resolution`, and resize to it."""
    return _crop_centre(image, resolution).resize(resolution[::-1], Image.Resampling.LANCZOS)


def _is_16_bit(image: ImageFile.ImageFile) -> bool:
    """Call it before `load`: Pillow shows 16-bit colour as RGB, and keeps the depth only in its decoder's arguments."""
    return image.mode.startswith("I") or (image.format != "BMP" and any(";16" in str(tile[3]) for tile in image.tile))


@contextmanager
def _open_image(stream: IO[bytes]) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):  # A 16-bit PGM is I too.
                raise ValueError("its pixels are signed or 32 bits wide, so their range is unknown; save 8 or 16 bits")
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                _check_tiff(image)
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"it has more than {limits.PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"it is damaged, or not in one of the formats {', '.join(_FORMATS)}") from error


def _check_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Raise a ValueError for the layouts that Pillow opens and then misreads."""
    tags, raw = image.tag_v2, image.info["compression"] == "raw"
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    colours = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
    misread = {
        "signed pixels": 2 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()),
        f"separate {bits}-bit planes": raw and planes and bits not in (1, 8),
        "0 for white": colours == 0 and (bits > 8 or (raw and planes)),
    }
    for layout, found in misread.items():
        if found:
            raise ValueError(f"it is a TIFF with {layout}, which Pillow would misread; convert it to PNG")


def _get_orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers show an image with unreadable EXIF as it is stored.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own method would decode it.
    return 1


def _is_grey(image: Image.Image) -> bool:
    if image.mode != "P":
        return Image.getmodebase(image.mode) == "L"
    # Optimisers give a grey image a palette.
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    used = colours[np.flatnonzero(image.histogram()[: len(colours)])]
    return bool((used == used[:, :1]).all())


def _convert_to_grey_or_rgb(image: Image.Image, data_range: Range) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.mode.startswith("I"):
        # Pillow would clip these. It keeps the high byte of 16-bit colour.
        values = np.asarray(image)
        levels = np.interp(values, data_range, (0, 255)).round() if data_range else values >> 8
        return Image.fromarray(np.where(values == image.info.get("transparency", -1), 255, levels).astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
