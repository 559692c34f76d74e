"""What counts as a model: a module, or what ``load_model`` gives."""

from torch import nn


class Loaded:
    """The part of a ``LoadedModel`` that packages below ``sources`` may rely on."""

    module: nn.Module
    task: str
    class_names: tuple[str, ...] | None


Model = nn.Module | Loaded


def module_of(model: Model) -> nn.Module:
    if isinstance(model, Loaded):
        return model.module
    if not isinstance(model, nn.Module):
        hint = " Give a name to effpath.load_model first." if isinstance(model, str) else ""
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.{hint}")
    return model
