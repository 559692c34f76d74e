"""From the sites of a pass to its table of units, in which a transformer's layers are grouped into nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile

from effpath.effects.activation_sites import Site, storage_key
from effpath.effects.passes import Layout
from effpath.effects.units import UnitLayer, Units
from effpath.trace import Value


class Wiring:
    """Which site reads which with none between, as the trace has it: without queries, keys and gates."""

    def __init__(self, layout: Layout, sites: Sequence[Site]) -> None:
        self._layout = layout
        self.sites = [site for site in sites if site.kind != "input"]
        at = {site.value: site for site in self.sites}
        nearest: dict[Value, frozenset[Site]] = {}
        self.reads: dict[Site, frozenset[Site]] = {}
        for step in layout.trace.steps:
            found = frozenset().union(*(nearest[each] for each in step.inputs))
            if site := at.get(step.output):
                self.reads[site], found = found, frozenset({site})
            nearest[step.output] = found
        self.last = nearest[layout.scores]
        self.leading = set(self.last)
        """The sites that lead to the scores."""
        self.readers: dict[Site, list[Site]] = {site: [] for site in self.sites}
        for site in reversed(self.sites):
            self.leading |= self.reads[site] if site in self.leading else set()
            for source in self.reads[site]:
                self.readers[source].append(site)

    def with_units(self) -> list[Site]:
        """All but the layers that make the scores, and embeddings outside a transformer."""
        inner = any(reader in self.leading for site in self.last for reader in self.readers[site])
        read_out = not inner and all(site.kind == "channel" and not site.given_name for site in self.last)
        coarse = self._is_transformer()
        return [
            site
            for site in self.sites
            if not (read_out and site in self.last) and (coarse or site.kind != "embedding")
        ]

    def _is_transformer(self) -> bool:
        return any(site.kind == "head" and not site.given_name for site in self.sites)

    def projection(self, head: Site) -> Site | None:
        """The layer that mixes an attention step's heads."""
        readers = self.readers[head]
        fits = len(readers) == 1 and readers[0].kind == "channel" and self.reads[readers[0]] == {head}
        return readers[0] if fits and head not in self.last else None

    def units(self, sites: Sequence[Site], parameters: Mapping[int, str]) -> Units:
        nodes = self._nodes(sites) if self._is_transformer() else {site: (site.kind, "") for site in sites}
        first_calls: dict[str, Site] = {}
        for site in sites:  # the calls of a recurrent cell share a name, and are one layer
            first_calls.setdefault(site.name, site)
        layers = []
        for site in first_calls.values():
            size, (node, block) = self._layout.axes(site).unit.size, nodes.get(site, (None, ""))
            layers.append(
                UnitLayer(site.name, site.kind, size, node, block, *self._parameters(site, parameters))
            )
        return Units(tuple(layers))

    def _nodes(self, sites: Sequence[Site]) -> dict[Site, tuple[str, str]]:
        """The kind of each node and its block's name. Projections and a block's hidden layers are no nodes."""
        kept = set(sites)
        free = {site for site in sites if site.kind == "channel"}
        free -= {site for site in free - self.last if all(r.kind == "head" for r in self.readers[site])}
        free -= {
            r for head in sites if head.kind == "head" for r in self.readers[head] if self.reads[r] == {head}
        }
        for pair in filter(None, map(self._low_rank, sites)):
            free -= set(pair) if not free.issuperset(pair) else set()  # an adapter of a projection
        blocks: dict[Site, list[Site]] = {}
        for site in (each for each in sites if each in free):
            hidden = self.reads[site]
            private = all(
                each in blocks and self.readers[each] == [site] and each not in self.last for each in hidden
            )
            blocks[site] = [*(member for each in hidden if private for member in blocks.pop(each)), site]
        names = {site: _common_module([each.name for each in members]) for site, members in blocks.items()}
        counts = Counter(names.values())
        nodes = {
            site: (site.kind, site.name * (site.kind == "embedding"))
            for site in sites
            if site.kind != "channel"
        }
        for site, members in blocks.items():
            outside = {source for each in members for source in self.reads[each]} - set(members)
            holds_others = any(each.name.startswith(f"{names[site]}.") for each in kept - set(members))
            name = names[site] if names[site] and counts[names[site]] == 1 and not holds_others else site.name
            nodes[site] = "mlp" if outside else "embedding", name
        return nodes

    def _low_rank(self, site: Site) -> tuple[Site, Site] | None:
        """The site and its only reader, if that is wider and reads nothing else, as in a low-rank adapter."""
        if site.kind != "channel" or len(self.readers[site]) != 1:
            return None
        (up,) = self.readers[site]
        alone = up.kind == "channel" and self.reads[up] == {site}
        return (site, up) if alone and up.value.size > site.value.size else None

    def _parameters(self, site: Site, names: Mapping[int, str]) -> tuple[str | None, int | None, str | None]:
        """The weight that makes a layer's channels or reads its heads, that axis of it, and the bias."""
        owner = self.projection(site) if site.kind == "head" else site
        step = owner.value.base.step if owner else None
        if owner is None or step is None or step.kind not in ("linear", "convolution"):
            return None, None, None
        weight, bias = (
            names.get(storage_key(each)) if each is not None and _is_whole(each) else None
            for each in (owner.weight, owner.bias if owner is site else None)
        )
        if step.kind == "convolution":
            axes = (
                [int(step.args["transposed"])]
                if step.args["groups"] == 1 or not step.args["transposed"]
                else []
            )
            axes = axes if owner is site else []
        else:
            of_input, of_weight, _ = step.args["labels"]
            axes = [axis for axis, label in enumerate(of_weight) if (label in of_input) != (owner is site)]
        return (weight, axes[0], bias) if weight and len(axes) == 1 else (None, None, None)


def _is_whole(view: object) -> bool:
    base = getattr(view, "_base", None)
    return base is None or base.numel() == view.numel()  # type: ignore[attr-defined]


def _common_module(names: Sequence[str]) -> str:
    levels = zip(*(name.split(".") for name in names))
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
