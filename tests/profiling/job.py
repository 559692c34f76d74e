"""A profile in a process of its own: ``job.py OUT [FUNCTION CALLS]`` dies at that call of that function."""

import os
import pathlib
import shutil
import sys
import warnings

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import effpath
from effpath.paths import class_files
from effpath.profiling import parts
from tests.helpers import golden


def example():
    """A model and 16 samples, two of them wrongly labelled."""
    model, x, _ = golden("lenet")
    labels = model(x).argmax(1)
    labels[:2] = (labels[:2] + 1) % 10
    return model, TensorDataset(x, labels)


def die_at(function, calls):
    owner = {
        "add": parts.Counter,
        "json_array": class_files,
        "publish": parts,
        "unlink": pathlib.Path,
        "rmtree": shutil,
    }[function]
    original, left = getattr(owner, function), [calls]

    def deadly(*args, **kwargs):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), 9)
        return original(*args, **kwargs)

    setattr(owner, function, deadly)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    model, data = example()
    out, options = pathlib.Path(sys.argv[1]), {"progress": False, "checkpoint_seconds": 0}
    if len(sys.argv) > 2:
        die_at(sys.argv[2], int(sys.argv[3]))
    effpath.profile(model, DataLoader(data, 3), out=out, **options)
    if torch.distributed.is_initialized():
        rank = torch.distributed.get_rank()
        torch.manual_seed(rank)
        odd = TensorDataset(*data[:15])
        loaders = {
            "shuffled": DataLoader(odd, 2, shuffle=True),
            "sampler": DataLoader(odd, 2, sampler=DistributedSampler(odd)),
            "one-batch": [odd[:]],
        }
        by_relevance = {"select": effpath.Relevance(20), "against": "rest", "reference": data[:][0]}
        effpath.profile(
            model, DataLoader(data, 3), out=out.with_name("relevance.h5"), **options, **by_relevance
        )
        for name, loader in loaders.items():
            effpath.profile(model, loader, **options).save(out.with_name(f"{name}-{rank}.h5"))
