"""Each way of saving an image gives the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from diffperf.data import limits
from diffperf.data.pixels import crop_and_resize
from diffperf.data.png import decode_plain, read_chunks
from diffperf.data.sources import open_dataset
from tests.data.files import encode_image, make_noise, read_all, write_directory

RGB, GREY = make_noise(8, 12, 3), make_noise(8, 12)
RAMP = np.stack(np.broadcast_arrays(*np.ogrid[40:200:48j, 60:220:64j], 90), -1).astype(np.uint8)
# How a camera stores the upright image under each EXIF orientation.
STORED = {
    2: lambda image: image[:, ::-1],
    3: lambda image: image[::-1, ::-1],
    4: lambda image: image[::-1],
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: image[::-1, ::-1].swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}


@pytest.fixture
def load(tmp_path):
    def load(*contents, resolution=None, **options):
        # Whatever the format, the name says PNG.
        directory = write_directory(tmp_path, {f"{number}.png": content for number, content in enumerate(contents)})
        return read_all(open_dataset(directory, resolution, **options)).transpose(0, 2, 3, 1).astype(int)

    return load


def encode_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def encode_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(width, height, depth, colour_type, rows):
    header = encode_chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0))
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", pixels) + encode_chunk(b"IEND", b"")


def encode_tiff(planes, bits, colours, *, separate=False, signed=False, deflated=False):
    """A TIFF of GREY's size with one strip for each plane, in layouts that Pillow does not write."""
    strips = [zlib.compress(plane.tobytes()) if deflated else plane.tobytes() for plane in planes]
    sizes, channels = [len(strip) for strip in strips], 3 if colours == 2 else 1
    tags = {256: [12], 257: [8], 258: [bits] * channels, 259: [8 if deflated else 1], 262: [colours]}
    tags |= {273: np.cumsum([8, *sizes[:-1]]).tolist(), 277: [channels], 278: [8], 279: sizes}
    tags |= {284: [1 + separate], 339: [1 + signed]}
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        packed = struct.pack(f"<{len(values)}I", *values)
        entries += struct.pack("<2HI", tag, 4, len(values))
        entries += packed if len(values) == 1 else struct.pack("<I", 8 + len(body))
        body += packed
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


def make_palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def test_colour_is_the_same_in_every_lossless_form(load):
    palette = make_palette_image(np.arange(96, dtype=np.uint8).reshape(8, 12), RGB)
    inks = Image.frombytes("CMYK", (12, 8), np.dstack([255 - RGB, 0 * GREY]).tobytes())
    forms = [encode_image(RGB, format) for format in ("PNG", "BMP", "TIFF", "PPM")]
    forms += [
        encode_image(RGB, "WEBP", lossless=True),
        encode_image(palette),
        encode_image(palette, "GIF"),
        encode_image(inks, "TIFF"),
    ]
    forms += [encode_image(np.dstack([RGB, np.full_like(GREY, 255)])), png(12, 8, 16, 2, (RGB * np.uint16(257)))]
    assert (load(*forms) == RGB).all()


def test_grey_is_one_channel_in_every_form_and_16_bits_are_scaled(load):
    wide = GREY * np.uint16(256) + 100
    forms = [
        encode_image(GREY),
        encode_image(wide),
        encode_image(wide, "TIFF"),
        encode_image(wide.astype(">u2"), "TIFF"),
    ]
    forms += [
        b"P5 12 8 65535\n" + wide.astype(">u2").tobytes(),
        encode_image(np.dstack([GREY, np.full_like(GREY, 255)])),
    ]
    forms += [encode_image(make_palette_image(255 - GREY, np.arange(256, dtype=np.uint8)[::-1].repeat(3)))]
    images = load(*forms, encode_image(GREY > 127))
    assert images.shape == (8, 8, 12, 1)
    assert (images[:-1, ..., 0] == GREY).all() and (images[-1, ..., 0] == 255 * (GREY > 127)).all()


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_few_bits_in_a_16_bit_image_need_the_flag(bits, format, load):
    content = encode_image(np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16), format)
    with pytest.raises(ValueError, match=rf"0\.png use only {bits} bits.*--data-range 0 {2**bits - 1}"):
        load(content)
    assert (load(content, data_range=(0, 2**bits - 1))[0, ..., 0] == GREY).all()


def test_few_bits_of_colour_are_rejected_but_one_dark_image_is_not(load):
    dark = png(12, 8, 16, 2, (RGB * np.uint16(4)).astype(">u2"))
    with pytest.raises(ValueError, match=r"only 10 bits.*full range"):
        load(dark)
    with pytest.raises(ValueError, match="cannot be applied to the 16-bit colour"):
        load(dark, data_range=(0, 1023))
    assert (load(dark, data_range=(0, 65535)) == load(dark, version=1)).all()
    assert (load(dark, png(12, 8, 16, 2, RGB * np.uint16(257)))[0] == RGB // 64).all()


def test_tiffs_with_separate_planes_that_pillow_reads_are_right(load):
    planes = RGB.transpose(2, 0, 1)
    wide = encode_tiff(planes * np.uint16(256) + 7, 16, 2, separate=True, deflated=True)
    assert (load(encode_tiff(planes, 8, 2, separate=True), wide) == RGB).all()
    assert (load(encode_tiff([255 - GREY], 8, 0))[0, ..., 0] == GREY).all()


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        (encode_tiff(RGB.transpose(2, 0, 1) * np.uint16(256), 16, 2, separate=True), "separate 16-bit planes"),
        (encode_tiff([GREY], 8, 1, signed=True), "signed pixels"),
        (encode_tiff([GREY * np.uint16(256)], 16, 0), "0 for white"),
        (encode_tiff([GREY], 8, 0, separate=True), "0 for white"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_that_pillow_would_misread_is_rejected_by_name(content, layout, load):
    with pytest.raises(ValueError, match=rf"0\.png: it is a TIFF with {layout}"):
        load(content)


@pytest.mark.parametrize("pixels", [RGB, GREY])
def test_the_png_fast_path_matches_pillow_and_reports_missing_rows(pixels, load):
    content = encode_image(pixels, dpi=(72, 72))
    assert np.array_equal(decode_plain(read_chunks(content)), Image.open(io.BytesIO(content)))
    compressed = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    header = png(12, 8, 8, 2 * (pixels.ndim == 3), [])[:33]
    split = (
        header
        + encode_chunk(b"IDAT", compressed[:9])
        + encode_chunk(b"IDAT", compressed[9:])
        + encode_chunk(b"IEND", b"")
    )
    assert np.array_equal(decode_plain(read_chunks(split)), pixels)
    with pytest.raises(ValueError, match=r"0\.png: it is damaged"):
        load(header + encode_chunk(b"IDAT", compressed[:50]) + encode_chunk(b"IEND", b""))


def test_grey_among_colour_gets_three_channels(load):
    grey, colour = load(encode_image(GREY), encode_image(RGB))
    assert (grey == GREY[..., None]).all() and (colour == RGB).all()


def test_jpegs_of_every_kind_show_the_image(load):
    plain = encode_image(RAMP, "JPEG", quality=95)
    others = encode_image(Image.fromarray(RAMP).convert("CMYK"), "JPEG", quality=95), plain + b"a phone's video clip"
    second = {"save_all": True, "append_images": [Image.fromarray(RGB)]}
    others += encode_image(RAMP, "JPEG", quality=95, progressive=True), encode_image(RAMP, "MPO", quality=95, **second)
    assert np.abs(load(plain, *others) - RAMP).mean(axis=(1, 2, 3)).max() < 1.5


def test_transparency_is_laid_on_white(load):
    alpha = make_noise(8, 12, 1, seed=1)
    indices = np.arange(96, dtype=np.uint8).reshape(8, 12)
    forms = (
        encode_image(np.dstack([RGB, alpha])),
        encode_image(make_palette_image(indices, RGB), transparency=alpha.tobytes()),
    )
    assert np.abs(load(*forms) - (RGB * (alpha / 255) + 255 - alpha)).max() < 0.51
    keyed = (
        encode_image(make_palette_image(indices, RGB), "GIF", transparency=0),
        encode_image(RGB, transparency=tuple(RGB[0, 0].tolist())),
    )
    assert (load(*keyed) == np.where(indices[..., None] == 0, 255, RGB)).all()
    keyed = encode_image(indices, transparency=5), encode_image(indices * np.uint16(257), transparency=5 * 257)
    assert (load(*keyed)[..., 0] == np.where(indices == 5, 255, indices)).all()


@pytest.mark.parametrize("orientation", STORED)
def test_exif_turns_an_image_before_sizes_are_compared(orientation, load):
    stored, tags = np.ascontiguousarray(STORED[orientation](RAMP)), encode_exif(orientation)
    plain = encode_image(stored)
    after_the_pixels = plain[:-12] + encode_chunk(b"eXIf", tags[6:]) + plain[-12:]
    forms = [
        encode_image(stored, format, exif=tags, lossless=True, quality=95) for format in ("PNG", "WEBP", "TIFF", "JPEG")
    ]
    *exact, jpeg = load(encode_image(RAMP), after_the_pixels, *forms)
    assert (np.array(exact) == RAMP).all() and np.abs(jpeg - RAMP).mean() < 1.5


@pytest.mark.parametrize("tags", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0", encode_exif(0)])
def test_unreadable_exif_is_skipped(tags, load):
    images = load(encode_image(RAMP, exif=tags), encode_image(RAMP, "JPEG", quality=95, exif=tags))
    assert np.abs(images - RAMP).mean() < 1


def test_resolution_crops_the_centre_and_filters(load):
    assert (load(encode_image(RGB[:, :11]), resolution=(8,)) == RGB[:, 1:9]).all()
    assert (load(encode_image(RGB), resolution=(4, 12)) == RGB[2:6]).all()
    means = RAMP[:, 8:56].reshape(6, 8, 6, 8, 3).mean(axis=(1, 3))
    turned = encode_image(np.rot90(RAMP), "JPEG", quality=95, exif=encode_exif(6))
    assert np.abs(load(encode_image(RAMP), turned, resolution=(6,)) - means).mean(axis=(1, 2, 3)).max() < 1.5
    checks = (np.indices((33, 33)).sum(0) % 2 * 200).astype(np.uint8)
    assert np.abs(load(encode_image(checks), encode_image(GREY), resolution=(11,))[0] - 100).max() < 3


@pytest.mark.parametrize("resolution", [(32, 32), (200, 300), (150, 100)])
def test_a_large_image_equals_pillows_lanczos(resolution, load):
    image = make_noise(150, 210, 3)
    errors = np.abs(
        load(encode_image(image), resolution=resolution)[0] - crop_and_resize(Image.fromarray(image), resolution)
    )
    assert errors.max() < 1e-4


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "BMP", "GIF"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
def test_a_truncated_file_is_named_on_opening(format, fraction, store):
    whole = encode_image(make_noise(32, 32, 3), format)
    with pytest.raises(ValueError, match=r"cut\.png: it is damaged"):
        open_dataset(store({"a.png": whole, "cut.png": whole[: int(fraction * len(whole))]}))


def test_one_wrong_pixel_byte_in_a_png_is_noticed(load):
    content = bytearray(encode_image(RGB, compress_level=0))
    content[100] ^= 1
    with pytest.raises(ValueError, match=r"0\.png: it is damaged"):
        load(content)


@pytest.mark.parametrize("height", [limits.PIXELS // 8192 + 1, 2**30])
def test_too_many_pixels_are_rejected_by_the_header(height, load):
    with pytest.raises(ValueError, match=r"0\.png: it has more than 67,108,864 pixels"):
        load(png(8192, height, 8, 0, []))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_without_a_range_are_rejected(dtype, load):
    with pytest.raises(ValueError, match="range is unknown"):
        load(encode_image(GREY.astype(dtype), "TIFF"))


def test_other_formats_are_not_opened_under_an_images_name(load):
    content = encode_image(RGB, "EPS")
    assert Image.open(io.BytesIO(content)).format == "EPS"
    with pytest.raises(ValueError, match="not in one of the formats"):
        load(content)
