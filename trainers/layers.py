"""Frozen parts of a model, and the layers that cannot be trained alike on any number of workers."""

from torch import nn

from lockstep.datasets.errors import Refused

_FROZEN = "_lockstep_frozen"


def freeze[Part: nn.Module](part: Part) -> Part:
    """Hold a part of a model still: its weights and batch-norm statistics stay, and it uses no dropout."""
    vars(part)[_FROZEN] = True
    return part.requires_grad_(False).eval()


def set_training(model: nn.Module) -> None:
    """For a model in evaluation mode, as `from_pretrained` leaves it. In any other, each part keeps its mode."""
    if not model.training:
        model.train()
    for module in model.modules():
        if _FROZEN in vars(module):
            module.eval()
            for part in module.modules():  # What was made trainable again is no longer frozen.
                if any(parameter.requires_grad for parameter in part.parameters(recurse=False)):
                    part.training = True


def check_layers(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refused(f"{name} is lazy and has no shape yet. Call the model on a sample in build_model.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refused(f"{name} has sparse gradients, which Lockstep cannot sum. Use sparse=False.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise Refused(
                f"{name} has max_norm, which rescales other rows on each worker. Rescale them in after_update."
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise Refused(
                f"{name} is a SyncBatchNorm, whose result depends on the number of workers. "
                "Use BatchNorm, and set micro_batch to the rows that it should see."
            )
