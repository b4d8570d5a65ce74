"""The captions of images, from text files, a metadata table or the members of shards."""

import csv
import io
import json
import posixpath
import re
import reprlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from diffperf.data import limits
from diffperf.data.labels import parse_json
from diffperf.data.listing import File, normalize_path, wrap_read_errors
from diffperf.data.shards import ShardFiles

_TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_TEXT_SUFFIXES = ("txt", "caption")
# Column names are compared in lower case, without spaces and punctuation. The first file column that exists counts.
_FILE_COLUMNS = ("filename", "imagefilename", "file", "filepath", "imagepath", "imagefile", "path", "image")
_CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 16


def read_captions(images: Sequence[File], listing: Sequence[File]) -> list[str]:
    """Return the caption of each of `images`, without surrounding whitespace.

    Args:
        images: Image files, or the `ShardFiles` of WebDataset shards.
        listing: All files of the directory or zip, among which the text files and tables are found.

    Raises:
        ValueError: An image has no caption, or two different ones.

    Example:
        >>> listing = list_directory(Path("photos"))  # doctest: +SKIP
        >>> read_captions(listing[:1], listing)  # doctest: +SKIP
        ['a cat']
    """
    if isinstance(images, ShardFiles):
        captions = [_read_caption_file(images.get_caption_file(index)) for index in range(len(images))]
        remedy = 'add a .txt member, or a .json member with a "caption"'
    else:
        captions = _read_directory_captions(images, listing)
        remedy = "add a .txt file with the same name, or a row to metadata.jsonl or metadata.csv"
    if missing_count := captions.count(""):
        others = f" (nor have {missing_count - 1:,} other images)" * (missing_count > 1)
        raise ValueError(f"{images[captions.index('')]} has no caption{others}; {remedy}")
    return captions


class _NameIndex:
    """Finds images by their exact names, or else without regard to letter case."""

    def __init__(self, names: Iterator[tuple[str, File]]) -> None:
        self._exact: dict[str, list[File]] = defaultdict(list)
        self._folded: dict[str, list[File]] = defaultdict(list)
        for name, image in names:
            self._exact[name].append(image)
            self._folded[name.casefold()].append(image)

    def find_images(self, name: str) -> list[File]:
        return self._exact.get(name) or self._folded.get(name.casefold(), [])


def _read_directory_captions(images: Sequence[File], listing: Sequence[File]) -> list[str]:
    found: dict[File, tuple[str, File]] = {}

    def assign_caption(matches: list[File], caption: str, origin: File) -> None:
        for image in matches if caption else ():
            earlier, earlier_origin = found.setdefault(image, (caption, origin))
            if earlier != caption:
                raise ValueError(
                    f"{image} has two captions, {reprlib.repr(earlier)} in {earlier_origin.name} and "
                    f"{reprlib.repr(caption)} in {origin.name}; remove one"
                )

    # A caption file is cat.txt or cat.jpg.txt.
    index = _NameIndex((name, image) for image in images for name in (image.name, posixpath.splitext(image.name)[0]))
    existing_names = {file.name for file in listing}
    directories = {image.directory for image in images}
    for file in listing:
        if file.suffix in _TEXT_SUFFIXES and (matches := index.find_images(posixpath.splitext(file.name)[0])):
            assign_caption(matches, _read_caption_file(file), file)
        elif posixpath.basename(file.name).lower() in _TABLE_NAMES:
            prefix = posixpath.join(file.directory, "")
            if not any(f"{directory}/".startswith(prefix) for directory in directories):
                continue  # It belongs to another split.
            absent = []
            for name, caption in _read_table(file):
                matches = index.find_images(prefix + normalize_path(name))
                assign_caption(matches, caption, file)
                if not matches and prefix + normalize_path(name) not in existing_names:
                    absent.append(name)
            if absent:
                warnings.warn(f"{file} lists {len(absent):,} files that are missing, such as {absent[0]}", stacklevel=2)
    return [found[image][0] if image in found else "" for image in images]


def _read_text(file: File, limit: int) -> str:
    with file.open(limit) as (stream, size):
        try:
            text = io.TextIOWrapper(io.BytesIO(stream.read(size)), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {error.start} is not valid UTF-8; save the file as UTF-8") from error
        if "\0" in text:
            raise ValueError("it holds NUL characters, as UTF-16 does; save the file as UTF-8")
    return text


def _read_caption_file(file: File | None) -> str:
    if file is None:
        return ""
    text = _read_text(file, limits.CAPTION_BYTES)
    if file.suffix != "json":
        return text.strip()
    with wrap_read_errors(file):
        return _get_caption(_normalize_record(parse_json(text)))


def _read_table(file: File) -> list[tuple[str, str]]:
    """Return the (file name, caption) rows of a metadata file."""
    text = _read_text(file, limits.JSON_BYTES)
    with wrap_read_errors(file):
        return list(_parse_json_lines(text) if file.suffix == "jsonl" else _parse_csv(text))


def _parse_json_lines(text: str) -> Iterator[tuple[str, str]]:
    for line_number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split at U+2028 in a caption.
        if line.strip():
            with _name_line(line_number):
                yield _parse_row(_normalize_record(parse_json(line)))


def _parse_csv(text: str) -> Iterator[tuple[str, str]]:
    lines = io.StringIO(text).readlines()
    header_index, delimiter, columns = _find_header(lines)
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        with _name_line(header_index + reader.line_num + 2):
            if (row := next(reader, None)) is None:
                return
            if len(row) > len(columns) and any(field.strip() for field in row[len(columns) :]):
                raise ValueError(
                    f"it has {len(row)} fields and the header has {len(columns)}; "
                    f"put a caption that contains {delimiter!r} in double quotes"
                )
            if any(field.strip() for field in row):
                yield _parse_row(dict(zip_longest(columns, row[: len(columns)], fillvalue="")))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and columns of the first line that names a file column and a caption column."""
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            columns = [_normalize_column(name) for name in line.rstrip().rstrip(delimiter).split(delimiter)]
            if set(columns) & set(_FILE_COLUMNS) and set(columns) & set(_CAPTION_COLUMNS):
                if repeated := [name for name in (*_FILE_COLUMNS, *_CAPTION_COLUMNS) if columns.count(name) > 1]:
                    raise ValueError(f"its header has the column {repeated[0]} twice")
                return index, delimiter, columns
    first_line = reprlib.repr(lines[0].strip() if lines else "")
    raise ValueError(f"it needs a header with the columns file_name and text, but starts with {first_line}")


@contextmanager
def _name_line(line_number: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line_number} must be one JSON object: {error.msg} at column {error.colno}") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {line_number}: {error}") from error


def _normalize_column(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _normalize_record(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"caption": "a cat"}}, got {reprlib.repr(record)}')
    return {_normalize_column(name): value for name, value in record.items()}


def _parse_row(record: Mapping[str, Any]) -> tuple[str, str]:
    name = next((record[column] for column in _FILE_COLUMNS if column in record), None)
    if not isinstance(name, str) or not record.keys() & _CAPTION_COLUMNS:
        raise ValueError(f"expected the strings file_name and text, got {reprlib.repr(record)}")
    return name.strip(), _get_caption(record)


def _get_caption(record: Mapping[str, Any]) -> str:
    captions = {}
    for column in _CAPTION_COLUMNS:
        match record.get(column):
            case str(caption) | [str(caption)]:
                if caption.strip():
                    captions[caption.strip()] = column
            case None:
                pass
            case value:
                raise ValueError(f"{column} must be one string, got {reprlib.repr(value)}")
    if len(captions) > 1:
        raise ValueError(f"{' and '.join(captions.values())} hold different captions; keep one of these columns")
    return next(iter(captions), "")
