"""The flags and the data that the two examples share."""

import argparse
import gzip
import os
import sys
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Samples = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # Images of 28 by 28, and their classes.


def positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    folder = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
    parser.add_argument("--data", type=Path, default=folder, help="a folder of MNIST-format files")
    parser.add_argument("--samples", type=positive, help="use only this many images")
    parser.add_argument("--batch", type=positive, default=256, help="samples in a step, in all")
    parser.add_argument("--epochs", type=positive, default=1)
    return parser


def read(folder: Path, part: str, most: int | None) -> Samples:
    """Returns the part called "train" or "t10k"."""
    images = _read_idx(folder / f"{part}-images-idx3-ubyte", (28, 28))
    labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or len(labels) == 0 or labels.max() > 9:
        sys.exit(f"The {part} files in {folder} must have one class from 0 to 9 for each image.")
    return images[:most].copy(), labels[:most].copy()


def _read_idx(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        data = path.read_bytes() if path.exists() else Path(f"{path}.gz").read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, items, *sides = np.frombuffer(data, ">u4", 2 + len(shape))
        if magic != 0x801 + len(shape) or tuple(sides) != shape:
            raise ValueError(f"it is not an IDX file of {'28 by 28 images' if shape else 'labels'}")
        return np.frombuffer(data, np.uint8, offset=8 + 4 * len(shape)).reshape(items, *shape)
    except (OSError, EOFError, ValueError, zlib.error) as problem:
        sys.exit(f"{path} cannot be read: {problem}")
