"""Writing an experiment's tables and figures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from experiments.roc import Detection


class Results:
    """One Markdown file of tables, and figures beside it."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / f"{name}.md"
        self.file.write_text("")

    def table(self, title: str, rows: Mapping[str, Mapping[str, object]]) -> None:
        columns = list(next(iter(rows.values())))
        lines = [["", *columns], ["---"] * (len(columns) + 1)]
        lines += [[name, *(str(row[column]) for column in columns)] for name, row in rows.items()]
        text = f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
        print(text, end="", flush=True)
        with self.file.open("a", encoding="utf-8") as file:
            file.write(text)

    def figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.file.with_name(f"{self.file.stem}-{name}.png"), dpi=100)

    def detections(self, name: str, title: str, by_method: Mapping[str, Mapping[str, Detection]]) -> None:
        """Two tables and a dot plot, from each method's figures on each set."""
        sets = list(next(iter(by_method.values())))
        figure = Figure(figsize=(10, 1.6 + len(sets) * (0.15 + 0.08 * len(by_method))), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        labels = {"auc": "AUC", "true_positives": "True positives at 5% false positives"}
        for axes, (field, label) in zip(panels, labels.items()):
            rows = {s: {m: getattr(row[s], field) for m, row in by_method.items()} for s in sets}
            self.table(f"{title}: {label}", rows)
            for method, offset in zip(by_method, np.linspace(-0.4, 0.4, len(by_method) + 2)[1:]):
                value, low, high = np.array([row[method] for row in rows.values()]).T
                heights = np.arange(len(sets)) + offset
                (dots,) = axes.plot(value, heights, "o", markersize=4, label=method)
                axes.hlines(heights, low, high, color=dots.get_color())
            axes.set_xlabel(label)
            axes.set_yticks(np.arange(len(sets) + 1) - 0.5, minor=True)
            axes.grid(axis="y", which="minor")
            axes.grid(axis="x", alpha=0.3)
        panels[0].set_yticks(range(len(sets)), sets)
        panels[0].invert_yaxis()
        figure.suptitle(f"{title}, with 95% intervals")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        self.figure(name, figure)
