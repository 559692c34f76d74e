"""Fashion-MNIST, and the two small networks that were trained on it."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from experiments.golden import networks

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def load(split: str, folder: str | Path = FOLDER) -> tuple[Tensor, Tensor]:
    """The "train" or "test" split: float32 images [N, 1, 28, 28] in 0..1, and int64 labels."""
    if split not in ("train", "test"):
        raise ValueError(f'split must be "train" or "test", not {split!r}')
    prefix = "train" if split == "train" else "t10k"
    pixels = _read_idx(Path(folder) / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(Path(folder) / f"{prefix}-labels-idx1-ubyte.gz")
    return torch.tensor(pixels).unsqueeze(1) / 255, torch.tensor(labels).long()


def lenet() -> nn.Module:
    """The trained LeNet, in eval mode."""
    return _trained("lenet")


def residual() -> nn.Module:
    """The trained network of three residual blocks, in eval mode."""
    return _trained("residual")


def _trained(name: str) -> nn.Module:
    model = networks.NETWORKS[name]()
    with np.load(Path(networks.__file__).with_name(f"{name}.npz")) as arrays:
        keys = [key for key in arrays if key.startswith("state/")]
        model.load_state_dict({key.removeprefix("state/"): torch.from_numpy(arrays[key]) for key in keys})
    return model.eval()


def _read_idx(file: Path) -> np.ndarray:
    if not file.exists():
        raise FileNotFoundError(
            f"{file} is missing: install Debian's dataset-fashion-mnist, or name the folder of the IDX files"
        )
    data = gzip.decompress(file.read_bytes())
    axes = data[3]
    shape = np.frombuffer(data, ">u4", count=axes, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(shape)
