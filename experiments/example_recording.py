"""Worked examples of ``record`` and ``intervene``, each checked against plain autograd or a closed form."""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import effpath


def one_layer_of_inception() -> None:
    """Record a single layer. Four branches read its input, and ``grad_input`` is this branch's share."""
    inception = torchvision.models.inception_v3(init_weights=False).eval()
    images, name = torch.randn(5, 3, 299, 299), "Mixed_6e.branch1x1.conv"
    conv = inception.get_submodule(name)

    with effpath.record(inception, layers=name, gradients=True) as run:
        loss = inception(images).square().sum()
        (to_output,) = torch.autograd.grad(loss, run[name].live_output, retain_graph=True)
        loss.backward()

    call = run[name]
    assert call.output.shape == call.grad_output.shape == (5, 192, 17, 17)
    assert call.grad_input.shape == (5, 768, 17, 17)
    assert {key: g.shape for key, g in call.grad_parameters.items()} == {"weight": (192, 768, 1, 1)}

    source = call.input.requires_grad_()
    expected = to_output, *torch.autograd.grad(conv(source), [source, conv.weight], to_output)
    found = call.grad_output, call.grad_input, call.grad_parameters["weight"]
    assert all(map(torch.equal, found, expected))


def everywhere(gradient: Tensor, value: float | Tensor) -> None:
    torch.testing.assert_close(gradient, torch.full_like(gradient, float(value)))


def gradients_in_closed_form() -> None:
    """The network computes ``mean(b * (a * x + c) + d)`` over 25 pixels. Then a gradient and an input are replaced."""
    net = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(1))
    a, c, b, d = (parameter.item() for parameter in net.parameters())
    image = torch.rand(1, 1, 5, 5)

    with effpath.record(net, gradients=True) as run:
        net(image).backward()

    first, second, pool = run["0"], run["1"], run["2"]
    everywhere(pool.grad_output, 1)
    everywhere(pool.grad_input, 1 / 25)
    everywhere(second.grad_output, 1 / 25)
    everywhere(second.grad_parameters["weight"], a * image.mean() + c)
    everywhere(second.grad_parameters["bias"], 1)
    everywhere(second.grad_input, b / 25)
    everywhere(first.grad_output, b / 25)
    everywhere(first.grad_parameters["weight"], b * image.mean())
    everywhere(first.grad_parameters["bias"], b)
    everywhere(first.grad_input, a * b / 25)

    net.zero_grad()
    with effpath.intervene(net, "0", grad_output=lambda gradient: -gradient):
        net(image).backward()
    everywhere(net[0].bias.grad, -b)
    everywhere(net[1].bias.grad, 1)

    with effpath.intervene(net, "1", input=torch.ones(5, 5)):
        everywhere(net(image), b + d)


def distillation() -> None:
    """A loss on ``live_output`` trains the model. Names are those of the module inside ``DataParallel``."""

    def network() -> nn.DataParallel[nn.Sequential]:
        return nn.DataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 3)))

    teacher, student = network().requires_grad_(False), network()
    optimizer, data, losses = torch.optim.Adam(student.parameters(), 0.05), torch.randn(64, 8), []

    for _ in range(30):
        with effpath.record(teacher, layers="0") as taught, effpath.record(student, layers="0") as learnt:
            teacher(data), student(data)
            loss = F.mse_loss(learnt["0"].live_output, taught["0"].output)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert student.module[0].weight.grad.abs().sum() > 0
    assert losses[-1] < losses[0] / 10


def reused_module_in_a_callback() -> None:
    """``on_backward`` gets each call with its gradients during ``backward()``, so they need not be stored."""
    model = torchvision.models.resnet18(num_classes=10)
    x, y = torch.randn(4, 3, 32, 32), torch.arange(4)
    seen = {}

    def callback(call: Any) -> None:
        seen[call.name] = call.input, call.output
        assert call.grad_input.equal(call.grad_output * (call.input > 0))

    with effpath.record(model, layers="layer1.0.relu", on_backward=callback):
        F.cross_entropy(model(x), y).backward()

    assert list(seen) == ["layer1.0.relu#2", "layer1.0.relu"]
    for before, after in seen.values():
        assert (before < 0).any() and after.equal(before.relu())


EXAMPLES = one_layer_of_inception, gradients_in_closed_form, distillation, reused_module_in_a_callback

if __name__ == "__main__":
    for example in EXAMPLES:
        example()
        print(f"{example.__name__}: as expected")
