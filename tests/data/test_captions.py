import json

import pytest

from diffperf.data.captioned import open_captioned_images
from tests.data.files import encode_flat_png, write_tar

CAPTIONS = ['a "café", at night; 猫', "two\nlines\u2028here"]
IMAGES = {"a.png": encode_flat_png(1), "sub/B 1.JPG": encode_flat_png(2)}
QUOTED = ['"a ""café"", at night; 猫"', '"two\nlines\u2028here"']


def read_captions(source, **options):
    return open_captioned_images(source, (8,), 4, **options).captions


def format_json_lines(file_key, caption_key, names=tuple(IMAGES)):
    rows = ({file_key: name, caption_key: text, "width": 6} for name, text in zip(names, CAPTIONS, strict=True))
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n\n"


LAYOUTS = {
    "text files": {"a.txt": CAPTIONS[0] + "\n", "sub/B 1.txt": CAPTIONS[1], "notes.txt": "unrelated"},
    "other names": {"a.png.txt": CAPTIONS[0], "sub/b 1.TXT": CAPTIONS[1]},
    "jsonl": {"metadata.jsonl": format_json_lines("file_name", "text")},
    "jsonl from Windows": {"Metadata.JSONL": format_json_lines("File Name", "Prompt", ["./A.PNG", "sub\\B 1.jpg"])},
    "csv": {"metadata.csv": f"file_name,text\na.png,{QUOTED[0]}\nsub/B 1.JPG, {QUOTED[1]}"},
    "spreadsheet": {"metadata.csv": f'sep=;\n"Caption";Image;\n{QUOTED[0]};a.png;\n;;\n{QUOTED[1]};sub/B 1;\n'},
    "nested": {"a.txt": CAPTIONS[0], "sub/metadata.tsv": f"file_name\ttext\nB 1.JPG\t{QUOTED[1]}\n"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_layout_gives_the_same_captions(layout, encoding, newline, store):
    files = {name: text.replace("\n", newline).encode(encoding) for name, text in LAYOUTS[layout].items()}
    assert read_captions(store(IMAGES | files)) == CAPTIONS


def test_shards_have_text_or_json_captions(tmp_path):
    members = {"a.png": encode_flat_png(1), "a.TXT": f"{CAPTIONS[0]}\r\n".encode("utf-8-sig"), "a.json": b"{}"}
    members |= {"b.json": json.dumps({"caption": CAPTIONS[1], "url": None}).encode(), "b.jpg": encode_flat_png(2)}
    assert read_captions(write_tar(tmp_path / "0.tar", members)) == CAPTIONS
    write_tar(tmp_path / "1.tar", {"c.png": encode_flat_png(3)})
    with pytest.raises(ValueError, match=r"1\.tar/c\.png has no caption"):
        read_captions(str(tmp_path))


def test_other_splits_need_no_captions_and_missing_images_are_reported(store):
    table = b"file_name,text\ntrain/a.png,cat\ntest/b.png,\ntrain/gone.png,dog\n"
    source = store(
        {
            "train/a.png": encode_flat_png(1),
            "test/b.png": encode_flat_png(2),
            "test/metadata.csv": b"?",
            "metadata.csv": table,
        }
    )
    with pytest.warns(UserWarning, match=r"1 files that are missing, such as train/gone\.png"):
        assert read_captions(source) == ["cat"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"a\.png has no caption; add a \.txt"),
        ({"a.txt": b" \r\n"}, r"a\.png has no caption"),
        ({"metadata.csv": b"file_name,text\na.png\n"}, r"a\.png has no caption"),
        ({"metadata.jsonl": b'{"file_name": "a.png", "text": null}'}, r"a\.png has no caption"),
        ({"a.txt": "café".encode("cp1252")}, r"a\.txt.*save the file as UTF-8"),
        ({"a.txt": "cat".encode("utf-16-le")}, r"a\.txt.*save the file as UTF-8"),
        ({"a.txt": b"cat", "metadata.csv": b"file_name,text\na.png,dog"}, r"two captions, 'cat' in a\.txt and 'dog'"),
        ({"metadata.csv": b"file_name,text\n\na.png,a cat, asleep"}, "line 3: it has 3 fields.*double quotes"),
        ({"metadata.csv": b'file_name,text\na.png,"a cat\nb.png,a dog'}, "line 2: unexpected end of data"),
        ({"metadata.csv": b"a.png,a cat"}, "needs a header with the columns file_name and text"),
        ({"metadata.csv": b"file_name,text,Text\na.png,cat,dog"}, "column text twice"),
        ({"metadata.csv": b"file_name,text,caption\na.png,cat,dog"}, "text and caption hold different captions"),
        ({"metadata.jsonl": b'\n{"file_name": "a.png", "text": ["cat", "dog"]}'}, "line 2: text must be one string"),
        ({"metadata.jsonl": b'{"file_name": "a.png", "label": "cat"}'}, "expected the strings file_name and text"),
        ({"metadata.jsonl": b"[\n]"}, "line 1 must be one JSON object"),
        ({"metadata.jsonl": b'[{"file_name": "a.png"}]'}, r"metadata\.jsonl: line 1: expected an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_ambiguous_caption_is_named(files, message, store):
    with pytest.raises(ValueError, match=message):
        read_captions(store({"a.png": encode_flat_png(1)} | files))
