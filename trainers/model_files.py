"""`ls.load_model`: a whole model from a TorchScript, torch.export or torch.package file."""

import io
import os
import types
import warnings
import zipfile
from typing import Any

import torch
from torch import nn

from lockstep.datasets.errors import Refused
from lockstep.trainers.storage import Folder

_MODE_ARGUMENTS = ("train", "training")


def load_model(path: str | os.PathLike[str]) -> nn.Module:
    """A model to return from `build_model`. These files hold code, so open only those that you trust."""
    file = Folder.at(path)
    try:
        data = io.BytesIO(file.parent.read(file.name))
        names = [name.partition("/")[2] for name in zipfile.ZipFile(data).namelist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise Refused(f"{file} cannot be opened as a model: {error}") from None
    data.seek(0)
    with warnings.catch_warnings(action="ignore"):  # Of TorchScript's deprecation, and of a buffer that is only read.
        if ".data/extern_modules" in names:
            return _packaged(data, names, str(file))
        if "constants.pkl" in names:
            return _scripted(torch.jit._serialization.load(data, "cpu"), str(file))  # Not public in torch 2.16.
        if "archive_format" in names:
            return with_modes(torch.export.load(data).module())
    raise Refused(f"{file} is not a TorchScript, torch.export or torch.package file. For plain weights, use init_from.")


def with_modes(module: Any) -> nn.Module:
    """torch.export fixes dropout and batch norm in one mode, and its modules refuse `train` and `eval`."""

    def train(self: Any, mode: bool = True) -> Any:
        for node in self.graph.nodes:
            for place, argument in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
                if argument.name in _MODE_ARGUMENTS and place < len(node.args):
                    node.update_arg(place, mode)
                elif argument.name == "dropout_p" and place < len(node.args):  # Attention has no mode of its own.
                    node.update_arg(place, node.meta.setdefault("dropout_p", node.args[place]) if mode else 0.0)
        self.recompile()
        return nn.Module.train(self, mode)

    module.train, module.eval = types.MethodType(train, module), types.MethodType(nn.Module.eval, module)
    trainable: nn.Module = module.train()
    return trainable


def _scripted(module: Any, path: str) -> nn.Module:
    for node in module.inlined_graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            arguments = zip(torch._C.parse_schema(node.schema()).arguments, node.inputs(), strict=False)
            fixed = {a.name: value.toIValue() for a, value in arguments if value.node().kind() == "prim::Constant"}
            drops = fixed.get("p", fixed.get("dropout", 1))
            if fixed.get("dropout_p") or (drops and any(fixed.get(name) for name in _MODE_ARGUMENTS)):
                raise Refused(
                    f"{path} was traced in training mode, so it would evaluate with dropout or a batch's own "
                    "statistics. Script it, or trace it in evaluation mode."
                )
    scripted: nn.Module = module
    return scripted


def _packaged(data: io.BytesIO, names: list[str], path: str) -> nn.Module:
    importer = torch.package.PackageImporter(data)
    pickles = [name.rpartition("/") for name in names if name.endswith((".pkl", ".pickle")) and name[0] != "."]
    found = [importer.load_pickle(package.replace("/", "."), name, "cpu") for package, _, name in pickles]
    models = [value for value in found if isinstance(value, nn.Module)]
    if len(models) != 1:
        raise Refused(f"{path} holds {len(models)} models in .pkl files, not one. Open it with torch.package yourself.")
    return models[0]
