"""The demo's data, network and attack: scikit-learn's 8×8 digits, a small CNN, and FGSM."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class DigitsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.fc1 = nn.Linear(32 * 4 * 4, 64)
        self.fc2 = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu())


def shuffled_digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(digits.images[:, None] / 16).float()[order], torch.tensor(digits.target)[order]


def trained(x: Tensor, y: Tensor) -> DigitsNet:
    torch.manual_seed(0)
    model = DigitsNet().to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in trange(15, desc="train", unit="epoch"):
        for rows in torch.randperm(len(x)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model.eval()


def attacked(model: nn.Module, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """One step along the sign of the loss's gradient (Goodfellow et al., 2015)."""
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), x)
    return (x.detach() + epsilon * gradient.sign()).clamp(0, 1)
