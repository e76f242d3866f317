"""State as JSON and safetensors, so that loading it runs no code."""

import json
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lockstep.datasets.errors import Refused
from lockstep.trainers.pieces import Pieces, is_spread, local

MODEL, TENSORS, TREE = "model.safetensors", "state.safetensors", "state.json"
_SMALL_BYTES = 1 << 20
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Part(NamedTuple):
    """Whose files, of how many ranks that each hold some rows of the weights."""

    rank: int = 0
    ranks: int = 1

    def file(self, name: str) -> str:
        return name if self.ranks == 1 else name.replace(".", f"-{self.rank + 1:05d}-of-{self.ranks:05d}.")


WHOLE = Part()


def pack(state: Mapping[str, Any], spent: Mapping[str, np.ndarray] = {}, part: Part = WHOLE) -> dict[str, np.ndarray]:
    """The files of a state, as bytes. Tied weights are stored under each name, so that a plain model loads them.

    It overwrites those of the `spent` files that have the right size.
    """
    tree, tensors = _sorted_out(state, part)
    files = {name: _safetensors(own, spent.get(name)) for name, own in tensors.items()}
    return files if part.rank else files | {TREE: np.frombuffer(json.dumps(tree).encode(), np.uint8)}


def sizes(state: Mapping[str, Any], part: Part = WHOLE) -> dict[str, int]:
    """Of the files of tensors that `pack` would give."""
    files = _sorted_out(state, part)[1]
    return {name: len(_head(own)[0]) + sum(t.nbytes for t in own.values()) for name, own in files.items()}


def check(state: Mapping[str, Any]) -> None:
    """Refuse a state that could not be saved, without the cost of copying it."""
    tensors: dict[str, Tensor] = {}
    _encode(state, "state", tensors)
    for tensor in tensors.values():
        _dtype_name(tensor.dtype)


def unpack(files: Mapping[str, Any], in_place: bool = False) -> dict[str, Any]:
    """The state that `pack` was given. With `in_place`, its tensors are views of the files, or `Pieces` of those."""
    tree = json.loads(bytes(files[TREE]))
    load = partial(_load, files.__getitem__, dict(tree["dict"]).get("ranks", 1), in_place)
    state: dict[str, Any] = _decode(tree, load(TENSORS))
    state["model"] = load(MODEL) | state["model"]
    return state


def unpack_parts(read: Callable[[str], bytes], *keys: str) -> dict[str, Any]:
    """The model and some other parts of a state. The optimizer's large file is read only if they need it."""
    tree = dict(json.loads(read(TREE))["dict"])
    load = cache(partial(_load, read, tree.get("ranks", 1), False))
    tensors = _Lazy(partial(load, TENSORS))
    state = {key: _decode(tree[key], tensors) for key in ("model", *keys) if key in tree}
    return state | {"model": dict(sorted(load(MODEL).items())) | state["model"]}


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


def _load(read: Callable[[str], Any], ranks: int, in_place: bool, name: str) -> dict[str, Any]:
    parts = defaultdict(list)
    for rank in range(ranks):
        data = read(Part(rank, ranks).file(name))
        for key, tensor in (_views(data) if in_place else safetensors.torch.load(bytes(data))).items():
            parts[key].append(tensor)
    join = Pieces if in_place else torch.cat
    return {key: own[0] if len(own) == 1 else join(own) for key, own in parts.items()}


def _views(data: Any) -> dict[str, Tensor]:
    """The library would copy all of a file, of which a rank wants a few rows."""
    start = 8 + int.from_bytes(bytes(data[:8]), "little")
    header = json.loads(bytes(data[8:start]))
    del header["__metadata__"]
    with warnings.catch_warnings(action="ignore"):  # That it is not writable.
        body = torch.frombuffer(data, dtype=torch.uint8)[start:]
    return {
        name: body[slice(*entry["data_offsets"])].view(_dtype_of(entry["dtype"])).view(entry["shape"])
        for name, entry in header.items()
    }


@cache
def _dtype_of(name: str) -> torch.dtype:
    head = json.dumps({"": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(len(head).to_bytes(8, "little") + head)[""].dtype


def _sorted_out(state: Mapping[str, Any], part: Part) -> tuple[Any, dict[str, dict[str, Tensor]]]:
    """The tree, and the tensors of each file. Those that are not spread over the ranks are rank 0's to write."""
    model = {name: value for name, value in state["model"].items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in state["model"].items() if name not in model}
    others: dict[str, Tensor] = {}
    tree = _encode({**state, "model": extra} | ({"ranks": part.ranks} if part.ranks > 1 else {}), "state", others)
    files: dict[str, dict[str, Any]] = {}
    for file, tensors in ((MODEL, model), (TENSORS, others)):
        own = files[part.file(file)] = {}
        tensor: Any
        for name, tensor in tensors.items():
            if is_spread(tensor) and not tensor.placements[0].is_shard(0):
                tensor = tensor.full_tensor()
            if is_spread(tensor) or not part.rank:
                own[name] = local(tensor)
    return tree, files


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
        body[first:last].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach(), non_blocking=True)
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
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
        name = where if isinstance(value, Tensor) and is_spread(value) else str(len(tensors))  # The same on all ranks.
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
            return tensors[body].numpy().copy()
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
