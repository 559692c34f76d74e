"""Does the map find what decides the class, where that is known?

    python -m experiments.planted

Sequences: one step of twenty carries the class, and the others are noise. Graphs: a random tree has a motif of five
nodes attached to it, a house or a ring, and the motif is the class. A node's features are its degree, one-hot.
The control is gradient × input, summed over each step's or node's features, in absolute value.
"""

import argparse

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import nn as layers
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree, to_undirected

import effpath

STEPS, MOTIF, DEGREES = 20, 5, 8
RING = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0)]
MOTIFS = [RING, [*RING, (1, 4)]]


class Recurrent(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.rnn, self.head = getattr(nn, kind)(4, 32, batch_first=True), nn.Linear(32, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


class GraphNetwork(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList(getattr(layers, kind)(width, 32) for width in (DEGREES, 32, 32))
        self.head = nn.Linear(32, 2)

    def forward(self, graphs: Data) -> Tensor:
        x = graphs.x
        for layer in self.layers:
            x = layer(x, graphs.edge_index).relu()
        return self.head(layers.global_max_pool(x, graphs.batch))


def sequences(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, their classes and their marked steps."""
    x, labels, steps = (
        0.3 * torch.randn(count, STEPS, 4),
        torch.randint(2, (count,)),
        torch.randint(1, STEPS, (count,)),
    )
    x[range(count), steps, labels] += 3
    return x, labels, steps


def graph() -> Data:
    """The motif's nodes come first. The tree hangs on node 0."""
    nodes, label = MOTIF + int(torch.randint(15, 26, ())), int(torch.randint(2, ()))
    tree = [(node, int(torch.randint(MOTIF, node, ()))) for node in range(MOTIF + 1, nodes)]
    edges = to_undirected(torch.tensor([*MOTIFS[label], (0, MOTIF), *tree]).T)
    degrees = degree(edges[0], nodes, torch.long).clamp(max=DEGREES - 1)
    return Data(x=nn.functional.one_hot(degrees, DEGREES).float(), edge_index=edges, y=torch.tensor([label]))


def train(model: nn.Module, batches: list[tuple[object, Tensor]], steps: int) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        x, labels = batches[step % len(batches)]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimiser.step()


def gradient_times_input(model: nn.Module, x: object, features: Tensor) -> np.ndarray:
    logits = model(x)
    (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).abs().sum(), features)
    return (gradient * features).sum(-1).abs().detach().numpy()


def found(maps: list[np.ndarray], planted: list[list[int]]) -> list[float]:
    """How often the map's peak is planted, and the share of the map that is."""
    peaks = [each.any() and each.argmax() in places for each, places in zip(maps, planted)]
    shares = [each[places].sum() / max(each.sum(), 1e-30) for each, places in zip(maps, planted)]
    return [np.mean(peaks), np.mean(shares)]


def measure(kind: str, samples: int, steps: int) -> list[float]:
    """Accuracy and chance, then peak and share for the path, the contrast's path and the control."""
    if kind.endswith("Conv"):
        model: nn.Module = GraphNetwork(kind)
        *training, x = (
            Batch.from_data_list([graph() for _ in range(size)]) for size in [64] * 16 + [samples]
        )
        train(model, [(each, each.y) for each in training], steps)
        labels, planted = x.y, [list(range(MOTIF))] * samples
        control = np.split(gradient_times_input(model, x, x.x.requires_grad_()), x.ptr[1:-1].numpy())
    else:
        model = Recurrent(kind)
        train(model, [sequences(64)[:2] for _ in range(32)], steps)
        x, labels, marked = sequences(samples)
        planted, control = marked[:, None].tolist(), list(gradient_times_input(model, x.requires_grad_(), x))
    plain, contrast = effpath.extract(model, x), effpath.extract(model, x, against="rest")
    chance = np.mean([len(places) / len(each) for places, each in zip(planted, control)])
    maps = [[path.input_map() for path in paths] for paths in (plain, contrast)]
    scores = [number for each in (*maps, control) for number in found(each, planted)]
    return [(plain.predicted == labels.numpy()).mean(), chance, *scores]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--models", nargs="+", default=["LSTM", "GRU", "RNN", "GCNConv", "SAGEConv", "GATConv"]
    )
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    print(
        "| Layer | Accuracy | Chance | Path: peak | share | Against the rest: peak | share | Control: peak | share |"
    )
    for kind in options.models:
        rows = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            rows.append(measure(kind, options.samples, options.steps))
        print(f"| {kind} | {' | '.join(f'{each:.2f}' for each in np.mean(rows, 0))} |", flush=True)


if __name__ == "__main__":
    main()
