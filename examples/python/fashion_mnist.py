"""The flags and the data that the two examples share."""

import argparse
import gzip
import os
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Samples = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # Images of 28 by 28, and their classes.
_MOST_LISTED = 30


def positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    folder = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
    parser.add_argument(
        "--data",
        type=Path,
        default=folder,
        help="a folder of MNIST-format files, torchvision's root, or FOLDER/emnist-SPLIT",
    )
    parser.add_argument("--samples", type=positive, help="use only this many images")
    parser.add_argument("--batch", type=positive, default=256, help="samples in a step, in all")
    parser.add_argument("--epochs", type=positive, default=1)
    return parser


def read(data: Path, most: int | None) -> tuple[Samples, Samples, int]:
    """Returns the training part, the test part, and the number of classes."""
    files = _find_set(data)
    parts = [files.read("train"), files.read("t10k")]
    if str(files) != str(data):
        print(f"Reading --data {files}", file=sys.stderr)
    training, test = ((images[:most].copy(), labels[:most].copy()) for images, labels in parts)
    return training, test, 1 + max(int(labels.max()) for _, labels in parts)


class _IdxSet(NamedTuple):
    """The four files of one data set."""

    folder: Path
    split: str = ""  # Such as "emnist-digits". It is empty for files with MNIST's names.

    def __str__(self) -> str:
        return str(self.folder / self.split)

    def read(self, part: str) -> Samples:
        start = f"{self.split}-{part.replace('t10k', 'test')}" if self.split else part
        images = _read_idx(self._file(f"{start}-images-idx3-ubyte"), (28, 28))
        labels = _read_idx(self._file(f"{start}-labels-idx1-ubyte"), ())
        if len(images) != len(labels) or len(labels) == 0:
            sys.exit(f"The {start} files in {self.folder} must have one class for each image.")
        # EMNIST stores its images transposed.
        return images.swapaxes(1, 2) if self.split else images, labels

    def _file(self, name: str) -> Path:
        entries = _entries_of(self.folder)
        for entry in entries:
            if _plain_name(entry) == name and entry.is_file():
                return entry
        held = ", ".join(entry.name for entry in entries[:_MOST_LISTED])
        if len(entries) > _MOST_LISTED:
            held += f" and {len(entries) - _MOST_LISTED} more"
        sys.exit(
            f"{self.folder / name} is missing, with or without .gz. "
            f"The folder holds {held or 'nothing that can be read'}."
        )


def _find_set(data: Path) -> _IdxSet:
    if not data.is_dir():
        if _plain_name(data).startswith("emnist-") and data.parent.is_dir():
            return _IdxSet(data.parent, _plain_name(data))
        sys.exit(f'"{data}" is not a folder.')
    sets = _sets_in(data)
    if not sets:  # torchvision keeps the files in ROOT/NAME/raw.
        sets = [each for folder in (data, *_entries_of(data)) for each in _sets_in(folder / "raw")]
    if len(sets) <= 1:
        return sets[0] if sets else _IdxSet(data)
    balanced = _IdxSet(sets[0].folder, "emnist-balanced")
    if balanced in sets and all(each.folder == balanced.folder for each in sets):
        return balanced
    sys.exit(f"{data} holds several data sets. Give --data one of {', '.join(map(str, sets))}.")


def _sets_in(folder: Path) -> list[_IdxSet]:
    images, names = "train-images-idx3-ubyte", sorted({*map(_plain_name, _entries_of(folder))})
    if images in names:
        return [_IdxSet(folder)]
    return [
        _IdxSet(folder, name.removesuffix(f"-{images}"))
        for name in names
        if name.startswith("emnist-") and name.endswith(f"-{images}")
    ]


def _entries_of(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _plain_name(file: Path) -> str:
    """Copies of these files differ in letter case, in a dot before `idx`, and in `.gz`."""
    return file.name.lower().replace(".", "-").removesuffix("-gz")


def _read_idx(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, items, *sides = np.frombuffer(data, ">u4", 2 + len(shape))
        if magic != 0x801 + len(shape) or tuple(sides) != shape:
            raise ValueError(f"it is not an IDX file of {'28 by 28 images' if shape else 'labels'}")
        return np.frombuffer(data, np.uint8, offset=8 + 4 * len(shape)).reshape(items, *shape)
    except (OSError, EOFError, ValueError, zlib.error) as problem:
        sys.exit(f"{path} cannot be read: {problem}")
