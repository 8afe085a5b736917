"""The examples find their data where torchvision and EMNIST put it."""

import gzip
import runpy
from pathlib import Path

import numpy as np
import pytest

read = runpy.run_path(str(Path(__file__).parents[2] / "examples/python/fashion_mnist.py"))["read"]
IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def write_set(folder: Path, split: str = "", classes: int = 10) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.array([0, 1, classes - 1], np.uint8)
    images = IMAGES.swapaxes(1, 2) if split else IMAGES
    for start in (f"{split}-train", f"{split}-test") if split else ("train", "t10k"):
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (folder / f"{start}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )


def classes_in(data: Path) -> int:
    training, test, classes = read(data, 2)
    assert training[0].tolist() == test[0].tolist() == IMAGES[:2].tolist()
    return classes


@pytest.mark.parametrize("data", [".", "FashionMNIST", "FashionMNIST/raw"])
def test_torchvisions_folders_load(tmp_path: Path, data: str) -> None:
    write_set(tmp_path / "FashionMNIST/raw")
    assert classes_in(tmp_path / data) == 10


def test_emnist_loads_upright_with_all_its_classes(tmp_path: Path) -> None:
    write_set(tmp_path / "EMNIST/raw", "emnist-letters", 27)
    assert classes_in(tmp_path) == 27
    write_set(tmp_path / "EMNIST/raw", "emnist-balanced", 47)
    assert classes_in(tmp_path) == 47
    assert classes_in(tmp_path / "EMNIST/raw/emnist-letters") == 27


def test_a_refusal_says_what_is_there(tmp_path: Path) -> None:
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit, match="ubyte is missing.*holds notes.txt"):
        read(tmp_path, None)
    write_set(tmp_path / "KMNIST/raw")
    write_set(tmp_path / "MNIST/raw")
    with pytest.raises(SystemExit, match="several data sets.*/KMNIST/raw, .*/MNIST/raw"):
        read(tmp_path, None)
