"""A torch DataLoader as a data set that gives the same kind of batches."""

from typing import Any

from torch.utils import data as torch_data

from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused
from lockstep.datasets.reading import adopt


def adopt_loader(loader: torch_data.DataLoader[Any], name: str) -> Data:
    """With the loader's collate function and, in training, its sampler and `drop_last`."""
    dataset, sampler = loader.dataset, loader.sampler
    if loader.batch_size is None:
        raise _refusal(name, "makes its own batches, with a batch_sampler or batch_size=None")
    is_stream = isinstance(dataset, torch_data.IterableDataset)
    kind = torch_data.SequentialSampler if is_stream else type(sampler)
    settings = vars(sampler)
    if kind is torch_data.SubsetRandomSampler:
        dataset = torch_data.Subset(dataset, [int(index) for index in settings["indices"]])
    elif isinstance(dataset, list | tuple) or hasattr(dataset, "shape"):
        dataset = torch_data.Subset(dataset, range(len(dataset)))  # type: ignore[arg-type]
    data = adopt(dataset, f"the {name!r} data").collate(loader.collate_fn)

    if kind is torch_data.WeightedRandomSampler and name == "train" and settings["replacement"]:
        data = data.sample(settings["weights"].numpy(), rows=settings["num_samples"])
    elif kind not in (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.SubsetRandomSampler):
        raise _refusal(name, f"has a {kind.__name__}")
    elif settings.get("replacement") or not (is_stream or len(sampler) == len(data)):  # type: ignore[arg-type]
        raise _refusal(name, f"has a {kind.__name__} that does not take each row once")
    data = data.in_order() if kind is torch_data.SequentialSampler else data
    return data.drop_last() if loader.drop_last else data


def _refusal(name: str, what: str) -> Refused:
    return Refused(
        f"The {name!r} DataLoader {what}, which Lockstep cannot follow on any number of workers and after a resume. "
        "Give it batch_size= and shuffle=, or use ls.data(dataset) with .sample, .balance or .group_by_length."
    )
