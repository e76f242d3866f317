"""State as JSON and safetensors, so that loading it runs no code."""

import json
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lockstep.datasets.errors import Refused

MODEL, TENSORS, TREE = "model.safetensors", "state.safetensors", "state.json"
_SMALL_BYTES = 1 << 20
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


def pack(state: Mapping[str, Any], spent: Mapping[str, np.ndarray] = {}) -> dict[str, np.ndarray]:
    """The files of a state, as bytes. Tied weights are stored under each name, so that a plain model loads them.

    It overwrites those of the `spent` files that have the right size.
    """
    tree, tensors = _sorted_out(state)
    files = {name: _safetensors(own, spent.get(name)) for name, own in tensors.items()}
    return files | {TREE: np.frombuffer(json.dumps(tree).encode(), np.uint8)}


def sizes(state: Mapping[str, Any]) -> dict[str, int]:
    """Of the files of tensors that `pack` would give."""
    return {
        name: len(_head(own)[0]) + sum(t.nbytes for t in own.values()) for name, own in _sorted_out(state)[1].items()
    }


def check(state: Mapping[str, Any]) -> None:
    """Refuse a state that could not be saved, without the cost of copying it."""
    tensors: dict[str, Tensor] = {}
    _encode(state, "state", tensors)
    for tensor in tensors.values():
        _dtype_name(tensor.dtype)


def unpack(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The state that `pack` was given."""
    state: dict[str, Any] = _decode(json.loads(files[TREE]), safetensors.torch.load(files[TENSORS]))
    state["model"] = safetensors.torch.load(files[MODEL]) | state["model"]
    return state


def unpack_parts(read: Callable[[str], bytes], *keys: str) -> dict[str, Any]:
    """The model and some other parts of a state. The optimizer's large file is read only if they need it."""
    tree = dict(json.loads(read(TREE))["dict"])
    tensors = _Lazy(cache(lambda: safetensors.torch.load(read(TENSORS))))
    state = {key: _decode(tree[key], tensors) for key in ("model", *keys) if key in tree}
    return state | {"model": dict(sorted(safetensors.torch.load(read(MODEL)).items())) | state["model"]}


def can_hold(value: Any) -> bool:
    """Whether a checkpoint can."""
    try:
        check({"": value})
    except Refused:
        return False
    return True


def small_form(value: Any) -> bytes | None:
    """Its bytes in a checkpoint, if it can be held there and is no larger than 1 MiB."""
    if getattr(value, "nbytes", 0) > _SMALL_BYTES or (isinstance(value, list | dict) and len(value) > _SMALL_BYTES):
        return None
    tensors: dict[str, Tensor] = {}
    try:
        tree = json.dumps(_encode(value, "", tensors)).encode()
        size = len(tree) + sum(tensor.nbytes for tensor in tensors.values())
        return tree + _safetensors(tensors).tobytes() if size <= _SMALL_BYTES else None
    except Refused:
        return None


class _Lazy(dict[str, Tensor]):
    def __init__(self, load: Callable[[], Mapping[str, Tensor]]) -> None:
        self._load = load

    def __missing__(self, name: str) -> Tensor:
        return self._load()[name]


def _sorted_out(state: Mapping[str, Any]) -> tuple[Any, dict[str, dict[str, Tensor]]]:
    """The tree, and the tensors of each file."""
    model = {name: value for name, value in state["model"].items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in state["model"].items() if name not in model}
    others: dict[str, Tensor] = {}
    return _encode({**state, "model": extra}, "state", others), {MODEL: model, TENSORS: others}


def _head(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, Any]]:
    """What comes before the tensors in their file, and what it says."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # Keeps each one aligned.
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, header


def _safetensors(tensors: Mapping[str, Tensor], spent: np.ndarray | None = None) -> np.ndarray:
    """Copies each tensor once, straight to its place in the file. The library's own way takes three copies."""
    head, header = _head(tensors)
    start, size = len(head), sum(tensor.nbytes for tensor in tensors.values())
    file = spent if spent is not None and len(spent) == start + size else np.empty(start + size, np.uint8)
    file[:start] = np.frombuffer(head, np.uint8)
    body = torch.from_numpy(file)[start:]
    for name, tensor in tensors.items():
        first, last = header[name]["data_offsets"]
        body[first:last].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return file


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    try:
        [(_, stored)] = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")}))
    except KeyError:
        raise Refused(f"A checkpoint cannot hold tensors of {dtype}, which safetensors does not know.") from None
    return str(stored["dtype"])


def _encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{where}[{i}]", tensors) for i, item in enumerate(items)]

    if isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"):
        name = str(len(tensors))
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return {"tensor" if isinstance(value, Tensor) else "array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, Mapping):
        pairs = [[_encode(k, where, tensors), _encode(v, f"{where}[{k!r}]", tensors)] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, deque):
        return {"deque": [each(value), value.maxlen]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: each(value)}
    raise Refused(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "A state_dict may hold tensors, arrays, numbers, strings, and containers of them."
    )


def _decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, body)] = node.items()
    match tag:
        case "tensor":
            return tensors[body]
        case "array":
            return tensors[body].numpy()
        case "scalar":
            return tensors[body].numpy()[()]
        case "dict":
            return dict(_decode(body, tensors))
        case "counter":
            return Counter(dict(_decode(body, tensors)))
        case "deque":
            return deque(*_decode(body, tensors))
        case "bytes":
            return bytes.fromhex(body)
    return _SEQUENCES[tag](_decode(body, tensors))
