"""How the files of contrasts were made, when a lost one still kept one term. They are never made again."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import effpath


def example():
    random = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 3))
    for parameter in model.parameters():
        parameter.data = torch.tensor(random.normal(size=parameter.shape), dtype=torch.float32)
    return model, torch.tensor(random.normal(size=(60, 6)), dtype=torch.float32)


def classes():
    model, x = example()
    return effpath.profile(model, [(x, model(x).argmax(1))], against="rest", progress=False)


def opposite():
    return effpath.ClassPaths.from_paths(effpath.extract(*example(), against="rest", direction=-1))


if __name__ == "__main__":
    model, x = example()
    folder = Path(__file__).parent
    detector = effpath.Detector(model, classes(), measure="overlap").fit(x + 0.1)
    detector.save(folder / "contrast_detector.h5")
    np.savetxt(folder / "contrast_suspicion.txt", detector.suspicion(x[:8] * 2))
    opposite().save(folder / "contrast_opposite.h5")
