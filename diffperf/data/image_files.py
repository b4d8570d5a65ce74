"""Images in a directory, a zip or tar shards, one to a file."""

import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from diffperf.data import pixels, png
from diffperf.data.batches import split_range
from diffperf.data.dataset import BYTES, UnreadableDataError, select_fingerprint_indices
from diffperf.data.decoded import DecodedDataset
from diffperf.data.listing import File
from diffperf.data.reading import ReadOptions
from diffperf.data.workers import get_default_worker_count, map_in_workers

_MAX_INSPECTED_FILES = 2**16
_MAX_THREADED_FILES = 512
TAIL_BYTES = 4096
_MAX_EAGER_BYTES = 2**14  # Decoding a smaller file costs little more than opening it a second time.
_FULL_RANGE = (0, 65535)
_MAX_CAMERA_BITS = 14


class ImageFiles(DecodedDataset):
    """Opening inspects every file, or an even spread of a large set, so that errors surface before training starts.

    What the inspection decodes goes into the cache, so the first epoch does not decode it again.
    """

    dtype = np.dtype(np.uint8)
    used_flags = ("data_range",)

    def __init__(
        self, files: Sequence[File], labels: np.ndarray | None, reading: ReadOptions, *, is_sharded: bool = False
    ) -> None:
        self._files, self.labels, self._reading = files, labels, reading
        self.count, self.is_sharded = len(files), is_sharded
        first_header = _read_header(files[0])
        self._first_size, size = first_header.size, reading.size or first_header.size
        self.shape = (1 if first_header.is_grey else 3, *size)
        self._allocate_cache()

        hashed_whole = select_fingerprint_indices(self.count)
        spread = () if is_sharded else range(0, self.count, math.ceil(self.count / _MAX_INSPECTED_FILES))
        indices = sorted({*spread, *hashed_whole})
        # The fingerprint is of the files' bytes: JPEG decoders round differently, and a run should outlive an upgrade.
        headers, digest = {}, hashlib.sha256()
        inspections = map_files(lambda index: self._inspect_file(index, is_whole=index in hashed_whole), indices)
        for index, (header, file_digest) in zip(indices, inspections, strict=True):
            headers[index] = header
            digest.update(file_digest)
        if reading.checks_range:
            deep = {index: header for index, header in headers.items() if header.is_16_bit}
            check_bit_depth(files, deep, reading)
        if first_header.is_grey and not all(header.is_grey for header in headers.values()):
            self.shape = (3, *size)
            self._allocate_cache()
        digest.update(f"{self.count} {self.shape}".encode())
        self._fingerprint = digest.hexdigest()

    def _inspect_file(self, index: int, *, is_whole: bool) -> tuple[pixels.Header, bytes]:
        """Check the whole file, or its header and its end. Return the header, and a digest of what was checked."""
        file, image, reading = self._files[index], None, self._reading
        with file.open() as (stream, size):
            decodes = (is_whole and not self.is_sharded) or (size <= _MAX_EAGER_BYTES and self._cache is not None)
            if not (decodes or is_whole):
                stream.seek(max(0, size - TAIL_BYTES))
            content = stream.read(size)
            if decodes:
                try:
                    image, header = pixels.decode_with_header(content, reading.size, reading.data_range)
                except Exception:
                    if is_whole:  # Other damage is reported when training reaches it, whatever the file's size.
                        raise
            if image is None:
                header = pixels.read_header(stream, content[-TAIL_BYTES:])
                if size <= TAIL_BYTES:
                    # All of it enters the fingerprint, so a run that began on it damaged would not know it repaired.
                    png.read_chunks(content)
        self._check_size(file, header.size)
        if image is not None and len(image) <= self.shape[0]:
            self._cache_image(index, image)
        return header, size.to_bytes(8) + hashlib.sha256(content if is_whole else content[-TAIL_BYTES:]).digest()

    def _check_size(self, file: File, size: tuple[int, ...]) -> None:
        if self._reading.size is None and size != self._first_size:
            raise UnreadableDataError(
                f"{self._files[0]} is {self._first_size[0]}×{self._first_size[1]} (height×width) but {file} is "
                f"{size[0]}×{size[1]}; add --resolution to crop and resize them"
            )

    def _decode_image(self, index: int) -> np.ndarray:
        file = self._files[index]
        with file.open() as (stream, size):
            image = pixels.decode(stream.read(size), self._reading.size, self._reading.data_range)
        self._check_size(file, image.shape[1:])
        if len(image) > self.shape[0]:
            raise UnreadableDataError(f"{file} is in colour, but all inspected images are grey; convert it")
        return image


def map_files[Result](function: Callable[[int], Result], indices: Sequence[int]) -> list[Result]:
    """Return `function(index)` for each of `indices`, computed in parallel."""
    worker_count = get_default_worker_count()
    if len(indices) <= _MAX_THREADED_FILES:  # Forking would cost more than the GIL does.
        with ThreadPoolExecutor(worker_count) as pool:
            return list(pool.map(function, indices))
    # This process takes the first part, which saves a fork and reports the earliest error first.
    own_task, *tasks = (indices[part] for part in split_range(len(indices), math.ceil(len(indices) / worker_count)))
    with map_in_workers(lambda task: list(map(function, task)), tasks, len(tasks)) as results:
        return [*map(function, own_task), *chain.from_iterable(results)]


def _read_header(file: File) -> pixels.Header:
    """Return the header of an image file, and raise `UnreadableDataError` if the file is truncated."""
    with file.open() as (stream, size):
        stream.seek(max(0, size - TAIL_BYTES))
        return pixels.read_header(stream, stream.read(size))


def check_bit_depth(all_files: Sequence[File], deep: dict[int, pixels.Header], reading: ReadOptions) -> None:
    """Check that the 16-bit images, whose headers are in `deep`, fit --data-range, or else that they fill 16 bits."""
    files, stated = [all_files[index] for index in deep], reading.data_range
    colour = [all_files[index] for index, header in deep.items() if not header.is_grey]
    if stated not in ((), _FULL_RANGE) and colour:
        raise ValueError(f"--data-range cannot be applied to the 16-bit colour of {colour[0]}; save them as a .npy")
    if stated not in ((), _FULL_RANGE, BYTES) and not files:
        raise ValueError("--data-range is for 16-bit grey images, and this data holds none")
    if stated or not files:
        return
    bits = 0
    hashed_whole = select_fingerprint_indices(len(all_files))
    for file in [all_files[index] for index in deep if index in hashed_whole] or files[
        :: select_fingerprint_indices(len(files)).step
    ]:
        with file.open() as (stream, size):
            bits = max(bits, 8 + int(pixels.decode(stream.read(size)).max()).bit_length())
        if bits > _MAX_CAMERA_BITS:
            return
    remedy = "scale them to the full range" if colour else f"add --data-range 0 {2**bits - 1}"
    raise ValueError(
        f"16-bit images such as {files[0]} use only {bits} bits, so they would be nearly black; {remedy}, "
        "or add --data-range 0 65535 if they are that dark"
    )
