"""Writes a model in each format, and opens the file again as a function, so that it can be checked.

torch 2.16 keeps the functions of TorchScript only in private modules.
"""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers.calls import Signature, named_tensors
from lockstep.trainers.weights import NOTES, plain_name

Reopened = Callable[..., Any]


class Graph(NamedTuple):
    """What an exporter is given."""

    signature: Signature
    padded: bool
    notes: str

    @property
    def shapes(self) -> Any:
        shapes, inputs = torch.export.ShapesCollection(), self.signature.inputs[0]
        for tensor, axes in zip(inputs, self.signature.varying_axes(self.padded), strict=True):
            shapes[tensor] = axes
        return shapes.dynamic_shapes(self.signature.module, inputs)


def as_program(graph: Graph, path: Path) -> Reopened:
    program = torch.export.export(graph.signature.module, graph.signature.inputs[0], dynamic_shapes=graph.shapes)
    program.example_inputs = None  # They are rows of the user's data.
    torch.export.save(program, path, extra_files={NOTES: graph.notes})
    return torch.export.load(path).module()


def as_traced(graph: Graph, path: Path) -> Reopened:
    traced = torch.jit._trace.trace(graph.signature.module, graph.signature.inputs[0], check_trace=False, strict=False)
    return _saved_script(traced, graph, path)


def as_scripted(graph: Graph, path: Path) -> Reopened:
    return graph.signature.flat(_saved_script(torch.jit._script.script(graph.signature.model), graph, path))


def as_onnx(graph: Graph, path: Path) -> Reopened:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise Refused(f"Exporting to ONNX needs {error.name}. Install it: pip install 'lockstep[onnx]'") from None
    signature = graph.signature
    outputs = [f"{name}_out" if name in signature.names else name for name in signature.outputs]
    program = torch.onnx.export(
        signature.module,
        signature.inputs[0],
        input_names=signature.names,
        output_names=outputs,
        dynamic_shapes=graph.shapes,
        verbose=False,
    )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Tracebacks, with the paths of this machine.
    program.model.metadata_props[NOTES] = graph.notes
    program.save(path)
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        named = dict(zip(signature.names, inputs, strict=True))
        return list(
            map(torch.from_numpy, session.run(None, {i.name: named[i.name].numpy() for i in session.get_inputs()}))
        )

    return run


def as_safetensors(model: nn.Module, notes: str, path: Path) -> None:
    """Tied weights are stored under each name, so that a plain model loads them."""
    state = {plain_name(name): value for name, value in model.state_dict().items()}
    for name in [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise Refused(f"{name} in the model's state is not a tensor, so safetensors cannot hold it. Use a checkpoint.")
    safetensors.torch.save_file(
        {n: t.clone(memory_format=torch.contiguous_format) for n, t in state.items()},
        path,
        {"format": "pt", NOTES: notes},
    )
    _compare(safetensors.torch.load_file(path), state, path.name, "weights")


def as_pretrained(model: Any, attributes: Iterable[Any], notes: str, folder: Path) -> None:
    """With any tokenizer or processor among the Trainer's attributes."""
    for part in (
        model,
        *(a for a in attributes if hasattr(type(a), "save_pretrained") and not isinstance(a, nn.Module)),
    ):
        part.save_pretrained(folder)
    (folder / NOTES).write_text(notes)
    if hasattr(model, "config_class"):  # Others, such as adapters, need more than a folder to be opened.
        _compare(
            type(model).from_pretrained(folder, dtype=model.dtype).state_dict(),
            model.state_dict(),
            folder.name,
            "weights",
        )


_HINTS: dict[Any, str] = {as_traced: "Try script=True", as_scripted: "Try it without script=True"}


def write_checked(exporter: Callable[[Graph, Path], Reopened], graph: Graph, path: Path) -> float:
    """Gives the largest difference between the file's outputs and the model's, over batches of several sizes."""
    module, worst = graph.signature.module, 0.0
    hint = _HINTS.get(exporter, "Traced TorchScript (.pt) accepts most models")
    with _explained(f"The model cannot be exported as {path.name}. {hint}"):
        reopened = exporter(graph, path)
    for inputs in graph.signature.inputs:
        shapes = f"outputs for inputs of the shapes {[list(tensor.shape) for tensor in inputs]}"
        expected = named_tensors(module(*(tensor.clone() for tensor in inputs)))
        with _explained(f"{path.name} gives no {shapes}, so it was not written. {hint}"):
            got = dict(zip(expected, named_tensors(reopened(*(t.clone() for t in inputs))).values(), strict=True))
        worst = max(worst, _compare(got, expected, path.name, shapes))
    return worst


def _saved_script(module: Any, graph: Graph, path: Path) -> Reopened:
    torch.jit._serialization.save(module, path, {NOTES: graph.notes})
    reopened: Reopened = torch.jit._serialization.load(path)
    return reopened


def _compare(got: dict[str, Tensor], expected: dict[str, Tensor], file: str, what: str) -> float:
    worst = 0.0
    for name, wanted in expected.items():
        found, wanted = got[name].double(), wanted.double()
        finite = wanted[wanted.isfinite()].abs()
        share = max(1e-3, 8 * torch.finfo(expected[name].dtype).eps) if expected[name].is_floating_point() else 0
        allowed = share * (finite.max().item() if finite.numel() else 0) + 1e-6
        if found.shape != wanted.shape or not torch.allclose(found, wanted, 0, allowed, equal_nan=True):
            raise RunFailed(
                f"{file} does not match the model in its {what} ({name!r}), so it was not written. The model may "
                "branch on its inputs' values or sizes, or draw random numbers. Try another format, or script=True."
            )
        worst = max(worst, (found - wanted).abs().nan_to_num().max().item() if found.numel() else 0.0)
    return worst


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """torch's exporters warn and log at length, and raise errors of many kinds."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Refused:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip()
        raise RunFailed(f"{what}.\n{cause[:2000]}") from error
    finally:
        logging.disable(logging.NOTSET)
