"""From the command line's data options to samples that a model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from effpath.cli.data.arrays import is_array_file, read_arrays
from effpath.cli.data.images import read_folder
from effpath.cli.data.labels import map_labels
from effpath.cli.data.samples import Sample, Samples
from effpath.cli.data.source import Source
from effpath.cli.data.tables import CSV_SUFFIXES, JSON_SUFFIXES, read_table
from effpath.cli.messages import InputError, note
from effpath.cli.models import Classifier
from effpath.cli.models.preprocessing import Preprocessing

__all__ = ["Data", "load_data"]

_TRIES_FOR_A_FIRST_SAMPLE = 100


@dataclass(frozen=True)
class Data:
    path: Path
    samples: Samples
    #: One for each of the model's classes.
    class_names: tuple[str, ...]

    @property
    def labelled(self) -> bool:
        return self.samples.classes is not None


def load_data(
    path: Path,
    classifier: Classifier,
    *,
    inputs: Sequence[str] = (),
    labels: str | None = None,
    label_map: Mapping[str, str] | None = None,
    limit: int | None = None,
    labelled: bool = True,
) -> Data:
    """Open the data, try the model on it, and map and show its labels. The keywords are the options."""
    preprocessing = classifier.preprocessing
    source = _open(path, preprocessing, inputs, labels)
    samples = Samples(source, preprocessing, range(len(source.ids)))
    samples = samples if limit is None else samples.drawn(limit)
    count = classifier.count_classes(preprocessing.stack([_first(path, samples).x]))
    if source.labels is None or not labelled:
        return Data(path, samples, classifier.class_names or tuple(map(str, range(count))))
    mapping = map_labels(
        source.labels,
        count=count,
        names=classifier.class_names,
        ids=classifier.class_ids,
        given=label_map,
        folders=source.folders,
    )
    note(mapping.describe([source.labels[row] for row in samples.rows]))
    return Data(path, replace(samples, classes=mapping.classes), mapping.names)


def _open(path: Path, preprocessing: Preprocessing, inputs: Sequence[str], labels: str | None) -> Source:
    if path.is_dir():
        if inputs or labels:
            raise InputError(
                f"{path} is a folder, whose labels are its folders' names. Leave out --inputs and --labels."
            )
        return read_folder(path)
    if is_array_file(path):
        return read_arrays(path, inputs=inputs, labels=labels, pictures=not preprocessing.reads_sequences)
    if path.suffix.lower() in CSV_SUFFIXES + JSON_SUFFIXES:
        return read_table(path, inputs=inputs, labels=labels, text=preprocessing.tokenizer is not None)
    raise InputError(
        f"The kind of data in {path} cannot be told from its name. "
        "Give a folder of pictures, or an .npz, .npy, IDX, .csv, .tsv or .jsonl file."
    )


def _first(path: Path, samples: Samples) -> Sample:
    tries = min(len(samples), _TRIES_FOR_A_FIRST_SAMPLE)
    for index in range(tries):
        if (sample := samples[index]).x is not None:
            return sample
    raise InputError(
        f"None of the first {tries} samples of {path} can be read. For {sample.id}: {sample.problem}."
    )
