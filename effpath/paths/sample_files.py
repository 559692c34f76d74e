"""Files of sample paths: one group for each batch."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from effpath.kernels.jit import Array
from effpath.paths.batch import LayerPaths, Origin, PathBatch, SampleFacts, objects
from effpath.paths.layers import Layers
from effpath.store.files import FilePath, json_array, writing
from effpath.store.reading import Reader, require

_COLUMNS = ("target", "predicted", "logit", "key", "label")
_LATER_COLUMNS = ("against", "position", "score", "number", "padding")  # older files lack some of these


class Arrays(Protocol):
    """A file, or a recording in memory."""

    def has(self, name: str) -> bool: ...
    def array(self, name: str) -> Array: ...
    def json(self, name: str) -> Any: ...


def encode_annotations(given: dict[str, Any]) -> dict[str, Array]:
    """Datasets for per-sample lists. Thumbnails may differ in size, so their pixels lie end to end."""
    plain, arrays = dict(given), {}
    if any(each is not None for each in plain.get("thumbnails", ())):
        images = plain["thumbnails"]
        plain["thumbnails"] = [None if each is None else each.shape for each in images]
        arrays["thumbnails"] = np.concatenate([each.ravel() for each in images if each is not None])
    return arrays | {"annotations": json_array(plain)}


def decode_annotations(reader: Arrays, group: str) -> dict[str, Any]:
    plain = reader.json(f"{group}/annotations")
    if reader.has(f"{group}/thumbnails"):
        shapes = plain["thumbnails"]
        ends = np.cumsum([np.prod(shape or 0) for shape in shapes])
        pixels = np.split(reader.array(f"{group}/thumbnails"), ends[:-1])
        plain["thumbnails"] = [each.reshape(shape) if shape else None for each, shape in zip(pixels, shapes)]
    return plain


def encode_samples(batch: PathBatch) -> dict[str, Array]:
    """The datasets that describe a batch's samples: all that annotating can change."""
    samples = batch.samples
    arrays = {f"sample_{name}": getattr(samples, name) for name in (*_COLUMNS, *_LATER_COLUMNS)}
    lists = {
        "ids": samples.id.tolist(),
        "tokens": samples.tokens.tolist(),
        "thumbnails": samples.thumbnail.tolist(),
    }
    return arrays | encode_annotations(lists) | {"origin": json_array(batch.origin.to_json())}


def _stored_fields(layers: Layers) -> tuple[str, ...]:
    return LayerPaths._fields if layers.by_relevance else LayerPaths._fields[:-2]


def encode_batch(batch: PathBatch) -> dict[str, Array]:
    """A batch's datasets. Each column holds all layers in turn, and within a layer all samples."""
    arrays = encode_samples(batch) | {"layers": json_array(batch.layers.to_json())}
    for name, columns in zip(_stored_fields(batch.layers), zip(*batch.found)):
        if name.endswith("offsets"):
            table = np.stack(columns)
            arrays[name] = table + (table[:, -1].cumsum() - table[:, -1])[:, None]
        else:
            arrays[name] = np.concatenate(columns)
    return arrays


def decode_batch(reader: Arrays, group: str) -> PathBatch:
    layers, origin = (
        Layers.from_json(reader.json(f"{group}/layers")),
        Origin.from_json(reader.json(f"{group}/origin")),
    )
    lists = decode_annotations(reader, group)
    present = (*_COLUMNS, *(name for name in _LATER_COLUMNS if reader.has(f"{group}/sample_{name}")))
    samples = SampleFacts.new(
        **{name: reader.array(f"{group}/sample_{name}") for name in present},
        id=objects(lists["ids"]),
        thumbnail=objects(lists["thumbnails"]),
        tokens=objects(lists["tokens"]),
    )
    count = len(samples.target)
    require(all(column.shape == (count,) for column in samples), "its samples' columns differ in length")
    whole = LayerPaths(*(reader.array(f"{group}/{name}") for name in _stored_fields(layers)))
    for offsets, columns in (
        (whole.neuron_offsets, whole[1:3] + whole[8:] * layers.by_relevance),
        (whole.synapse_offsets, whole[4:7]),
    ):
        fits = offsets.shape == (len(layers), count + 1) and all(
            c.shape == (offsets[-1, -1],) for c in columns
        )
        require(
            fits and (np.diff(offsets.ravel(), prepend=0) >= 0).all(), "its offsets do not match its arrays"
        )
    found, weights = [], 0
    for layer, offsets, spans in zip(layers, whole.neuron_offsets, whole.synapse_offsets):
        neurons, terms = slice(offsets[0], offsets[-1]), slice(spans[0], spans[-1])
        length = (spans[-1] - spans[0]) * layer.weighted
        part = whole.part(offsets - offsets[0], spans - spans[0], neurons, terms)
        part = part._replace(weight=whole.weight[weights : weights + length])
        weights += length
        limits = layer.output.size, layer.source_size, layer.output.size, layer.space("weight")
        for index, limit in zip((part.neuron, part.source, part.target, part.weight), limits):
            inside = index.dtype == np.int32 and (not len(index) or 0 <= index.min() <= index.max() < limit)
            require(inside and len(part.weight) == length, f"an index lies outside layer {layer.name!r}")
        found.append(part)
    return PathBatch(layers, tuple(found), samples, origin)


def save_batches(parts: Iterable[PathBatch], file: FilePath, if_exists: str) -> None:
    """Write paths as they come, so that a long run need not hold them."""
    with writing(file, "sample_paths", if_exists) as out:
        stored_as: dict[bytes, str] = {}
        batches = 0
        for batch in parts:
            for key, array in encode_batch(batch).items():
                name = f"batches/{batches}/{key}"
                if key in ("layers", "origin") and stored_as.setdefault(array.item(), name) != name:
                    out.link(name, stored_as[array.item()])  # batches that agree share one dataset
                else:
                    out[name] = array
            batches += 1
        out["meta"] = json_array({"batches": batches})


def load_batches(reader: Reader) -> list[PathBatch]:
    batches = [decode_batch(reader, f"batches/{i}") for i in range(reader.json("meta")["batches"])]
    reader.close()
    return batches
