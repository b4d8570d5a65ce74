"""Separating the training split from held-out splits, by the names of directories, files and arrays."""

import posixpath
import re
import warnings
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from diffperf.data.listing import File, normalize_path
from diffperf.data.reading import Split

_WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validate|validation|eval|evaluate|evaluation|dev",
    "test": "test|tests|testing|tst|holdout|heldout",
}
# Words that do not make a split's name the name of something else, as "tube" does.
_FILLER = "sets?|data(?:set)?|images?|imgs?|pics|photos|files|samples|split|labels?|final|public|private|hr|lr|[abxy]"
_WORD = re.compile(rf"({_FILLER})?(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _WORDS.items())})(?P<end>{_FILLER})?")
_ALIASES = {r"t10k": "test", r"(hold|held)[-_ ]out": "holdout", r"trainval": "train val", r"^([xy])_?te$": r"\1 test"}
_ALIASES |= {r"^([xy])_?tr$": r"\1 train"}
_MAY_BE_HELD_OUT = re.compile("te?st|val|dev|h[oe]ld|t10k", re.IGNORECASE)
_MANY_CLASSES = 4
_LISTS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst")
_LIST_NAME = re.compile("split|partition|is_?train", re.IGNORECASE)


class _SplitName(NamedTuple):
    split: str
    subject: tuple[str, ...]
    """The name's other words, less fillers. Two splits of one set share them."""
    is_last: bool
    """Whether no such word follows the split's."""


@lru_cache(maxsize=4096)
def _parse_split_name(name: str) -> _SplitName | None:
    for pattern, word in _ALIASES.items():
        name = re.sub(pattern, word, name, flags=re.IGNORECASE)
    for spelling in (name, re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)):
        words = [word for word in re.findall(r"[^\W\d_]+", spelling.lower()) if not re.fullmatch(_FILLER, word)]
        matches = {index: match for index, word in enumerate(words) if (match := _WORD.fullmatch(word))}
        found = {split: index for index, match in matches.items() for split in _WORDS if match[split]}
        if "train" in found and "test" in found:
            return None
        if found:
            split = next(split for split in ("train", "test", "val") if split in found)
            index = found[split]
            return _SplitName(split, (*words[:index], *words[index + 1 :]), index == len(words) - 1)
    return None


def parse_split(name: str) -> str | None:
    """Return the split that `name` denotes. In a path, the innermost component that denotes one counts."""
    return next((named.split for part in name.split("/")[::-1] if (named := _parse_split_name(part))), None)


def may_list_splits(name: str) -> bool:
    """Whether a list or an array of this name could say which samples are held out."""
    return parse_split(name) is not None or bool(_LIST_NAME.search(name))


def _resolve_split(path: Path, names: list[str], split: Split | None) -> str:
    """Return `split`; or the split that `path` is named after, if it holds no training data; or else train."""
    own = _parse_split_name(path.name.partition(".")[0])
    if split is None and own and own.is_last and all(parse_split(name) != "train" for name in names):
        return own.split if any(parse_split(name) == own.split for name in names) else "train"
    return split or "train"


def select_split_names(names: list[str], split: Split | None, path: Path) -> list[str]:
    """Return those `names` of whole datasets in `path` that belong to the selected split."""
    selected = _resolve_split(path, names, split)
    if selected == "all" or not names:
        return names
    chosen = [name for name in names if parse_split(name) == selected]
    if selected == "train":
        chosen = chosen or [name for name in names if parse_split(name) is None]
    if not chosen:
        raise build_missing_split_error(path, selected, names[0])
    return chosen


def build_missing_split_error(path: Path | str, selected: str, example: str | None = None) -> ValueError:
    if example and (held := parse_split(example)) and selected == "train":
        return ValueError(f"{path} holds {example}, but no training split; to use that, add --data-split {held}")
    return ValueError(f"--data-split {selected}: {path} holds no such split")


def select_split_files(files: list[File], listing: list[File], split: Split | None) -> list[File]:
    """Return the files of the selected split, which any path component may name. `listing` holds all files."""
    root, directories = files[0].root, sorted({file.directory for file in files})
    selected = _resolve_split(root, directories, split)
    if selected == "all":
        return files
    if selected != "train":
        chosen = [file for file in files if _find_outermost_split(file.name) == selected]
    else:
        kept = _select_training_directories(root, directories, is_explicit=split is not None)
        chosen = [file for file in files if file.directory in kept]
        if len(chosen) == len(files):
            chosen = _select_training_files(files, is_explicit=split is not None)
        if len(chosen) == len(files) and not all(parse_split(directory) == "train" for directory in directories):
            _check_split_lists(files, listing)
    if not chosen:
        raise build_missing_split_error(root, selected, directories[0])
    return chosen


def _find_outermost_split(name: str) -> str | None:
    parsed = [named for part in posixpath.splitext(name)[0].split("/") if (named := _parse_split_name(part))]
    return min(parsed, key=lambda named: bool(named.subject)).split if parsed else None


def _select_training_directories(root: Path, directories: list[str], *, is_explicit: bool) -> set[str]:
    """Return the directories of the training split, pruning held-out subdirectories at every level."""
    children: dict[str, set[str]] = defaultdict(set)
    for directory in directories:
        while directory:
            directory, _, name = directory.rpartition("/")
            children[directory].add(name)
    has_training = any(_find_outermost_split(f"{directory}/") == "train" for directory in directories)
    kept, pending, with_files = set(), [""], set(directories)
    while pending:
        parent = pending.pop()
        training, held = _partition_siblings(children[parent])
        others = sorted(children[parent] - {*training, *held})
        if held and not is_explicit:
            if not training and not others and not has_training:
                raise build_missing_split_error(root / parent, "train", held[0])
            _check_not_classes(root / parent, training, held, others)
        if held and training:
            if unused := [*others, *["the files beside its directories"] * (parent in with_files)]:
                message = f"only the training split of {root / parent} is used, and not {', '.join(unused[:3])}"
                warnings.warn(message, stacklevel=2)
        else:
            kept.add(parent)
        pending += [posixpath.join(parent, name) for name in (training if held and training else training + others)]
    return kept


def _partition_siblings(siblings: set[str]) -> tuple[list[str], list[str]]:
    """Return the training and the held-out directories among `siblings`. bullet_train and test_tube are neither."""
    parsed = {name: named for name in sorted(siblings) if (named := _parse_split_name(name))}
    subjects = {named.subject for named in parsed.values() if named.split == "train"}
    # Beside a plain train, test_blurry is a split, unless many classes or other kinds of train stand there too.
    has_kinds = any(named.split == "train" and named.subject and named.is_last for named in parsed.values())
    plain = () in subjects and not has_kinds and len(siblings) - len(parsed) < _MANY_CLASSES
    training = [name for name, named in parsed.items() if named.split == "train"]
    others = {name: named for name, named in parsed.items() if named.split != "train"}
    held = [name for name, named in others.items() if named.is_last or named.subject in subjects or plain]
    fitting = {(), *(parsed[name].subject for name in held)}  # Beside train, train_masks is something else.
    return [name for name in training if () not in subjects or parsed[name].subject in fitting], held


def _check_not_classes(location: Path, training: list[str], held: list[str], others: list[str]) -> None:
    """Raise a ValueError if directories named like splits may be classes, as among several other directories."""
    subjects = {(), *(named.subject for name in training if (named := _parse_split_name(name)))}
    is_sure = any(named.subject in subjects for name in held if (named := _parse_split_name(name)))
    unnamed = [name for name in others if not _parse_split_name(name)]
    if unnamed and (not training or not is_sure or len(unnamed) >= len(training) + len(held)):
        raise ValueError(
            f"{location / held[0]} may be held-out data, or a class like {unnamed[0]}; add --data-split train to "
            f"{f'take only {training[0]}' if training else 'leave it out'}, "
            f"or give --data {location} --data-split all to take every directory there"
        )


def _select_training_files(files: list[File], *, is_explicit: bool) -> list[File]:
    """Return `files` without those named as held out, such as test_1.png beside train_1.png."""
    suspects = (file for file in files if _MAY_BE_HELD_OUT.search(file.stem))
    held = {file: named for file in suspects if (named := _parse_split_name(file.stem)) and named.split != "train"}
    if not held or len(held) == len(files):  # One set, whose directory the user has chosen.
        return files
    others = [_parse_split_name(file.stem) for file in files if file not in held]
    subjects = {named.subject for named in others if named}
    in_one_directory = len({file.directory for file in files}) == 1
    sure = {file for file, named in held.items() if named.subject in subjects or (all(others) and in_one_directory)}
    likely = [file for file, named in held.items() if named.is_last and file not in sure]
    if len(likely) > 1 and not is_explicit:
        raise ValueError(
            f"{len(likely):,} files such as {likely[0]} are named as held-out data; add "
            "--data-split train to leave them out, or --data-split all to take them"
        )
    left_out = sure.union(likely if is_explicit else ())
    return [file for file in files if file not in left_out]


def _check_split_lists(files: list[File], listing: list[File]) -> None:
    """Raise a ValueError if a text file lists the held-out images, as in Food-101 and CelebA."""
    lists = [file for file in listing if file.name.lower().endswith(_LISTS)]
    stems = {file.stem for file in files} if lists else set()
    for file in lists:
        if file.stem in stems or not may_list_splits(file.stem) or parse_split(file.stem) == "train":
            continue
        with file.open() as (stream, _):
            words = re.split(r"[\s,;\"'\[\]]+", stream.read(2**16).decode(errors="replace"))
        # A bare number may be a label.
        listed = (posixpath.basename(normalize_path(word)) for word in words if not word.isdigit() or len(word) > 3)
        if _LIST_NAME.search(file.stem) or any(posixpath.splitext(word)[0] in stems for word in listed):
            raise ValueError(
                f"{file} seems to list held-out images; give a directory of the training images "
                "alone, or add --data-split all to take them all"
            )
