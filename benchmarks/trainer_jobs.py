"""A job for each kind of Trainer, and the same work as a hand-written loop with resident tensors and fused Adam."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import lockstep as ls

ROWS = 12_800


def mlp(outputs, inputs=784):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, outputs))


def shuffled(columns, size):
    while True:
        for rows in torch.randperm(len(next(iter(columns.values())))).split(size):
            yield {name: column[rows] for name, column in columns.items()}


class Job:
    """The Trainer's side is `build_data` and `build_model`; the loop's is `batches` and `by_hand`."""

    def build_data(self):
        return {"train": self.columns()}

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), self.lr, fused=True)

    def batches(self):
        return shuffled(self.columns(), self.batch_size)

    def trainer(self):
        return self

    def loop(self):
        """Yields after each step. Its metrics are summed as tensors, and never read."""
        model, totals = self.build_model(), {}
        optimizers = self.build_optimizer(model)
        phases = optimizers.items() if isinstance(optimizers, dict) else [(None, optimizers)]
        for batch in self.batches():
            for phase, optimizer in phases:
                metrics = self.by_hand(model, batch, phase)
                optimizer.zero_grad()
                metrics["loss"].backward(inputs=optimizer.param_groups[0]["params"] if phase else None)
                optimizer.step()
                for name, value in metrics.items():
                    totals[phase, name] = totals.get((phase, name), 0) + value.detach()
            yield


class Multiclass(Job, ls.Classification):
    label_smoothing = 0.1

    def columns(self):
        return {"x": torch.rand(ROWS, 784), "y": torch.randint(10, (ROWS,))}

    def build_model(self):
        return mlp(10)

    def by_hand(self, model, batch, _):
        logits, y = model(batch["x"]), batch["y"]
        return {
            "loss": F.cross_entropy(logits, y, label_smoothing=0.1),
            "accuracy": (logits.argmax(1) == y).sum(),
            "top5": (logits.topk(5).indices == y[:, None]).sum(),
        }


class Multilabel(Job, ls.Classification):
    multilabel = True

    def columns(self):
        return {"x": torch.rand(ROWS, 784), "y": torch.rand(ROWS, 10) < 0.3}

    def build_model(self):
        return mlp(10)

    def by_hand(self, model, batch, _):
        logits, y = model(batch["x"]), batch["y"]
        said = logits > 0
        loss = F.binary_cross_entropy_with_logits(logits, y.float())
        return {"loss": loss, "hits": (said & y).sum(), "said": said.sum(), "true": y.sum()}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(14, 800)

    def forward(self, a, b):
        return self.layers(torch.cat([a, b], 1)).split([4, 10], 1)


class Heads(Job):
    def columns(self):
        inputs = {"a": torch.rand(ROWS, 784), "b": torch.rand(ROWS, 16)}
        return inputs | {"size": torch.rand(ROWS, 4), "kind": torch.randint(10, (ROWS,))}

    def build_model(self):
        return TwoHeads()

    def measures(self, size, kind, true_size, true_kind):
        mse, entropy = F.mse_loss(size, true_size), F.cross_entropy(kind, true_kind)
        others = {"mae": F.l1_loss(size.detach(), true_size), "accuracy": (kind.argmax(1) == true_kind).sum()}
        return {"loss": 0.5 * mse + entropy, "mse": mse, "entropy": entropy, **others}


TWO = {"inputs": ["a", "b"], "targets": {"size": ls.Target(weight=0.5), "kind": ls.Target()}}


class Supervised(Heads, ls.Supervised):
    inputs, targets = TWO.values()

    def by_hand(self, model, batch, _):
        return self.measures(*model(batch["a"], batch["b"]), batch["size"], batch["kind"])


class Masked(Heads, ls.Masked):
    inputs, targets = TWO.values()

    def columns(self):
        return super().columns() | {"size_mask": torch.rand(ROWS, 4) < 0.5, "kind_mask": torch.rand(ROWS) < 0.5}

    def by_hand(self, model, batch, _):
        (size, kind), sized, known = model(batch["a"], batch["b"]), batch["size_mask"], batch["kind_mask"]
        return self.measures(size[sized], kind[known], batch["size"][sized], batch["kind"][known])


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(40, 64, batch_first=True), nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])[..., 0]


class Sequence(Job, ls.Sequence):
    batch_size = 32

    def columns(self):
        lengths = torch.randint(20, 61, (3200,)).tolist()
        return {"x": [torch.rand(length, 40) for length in lengths], "y": list(map(torch.rand, lengths))}

    def build_model(self):
        return Frames()

    def batches(self):
        columns = self.columns()
        for batch in shuffled({"row": torch.arange(3200)}, self.batch_size):
            own = {name: [column[row] for row in batch["row"].tolist()] for name, column in columns.items()}
            padded = {name: pad_sequence(rows, batch_first=True) for name, rows in own.items()}
            yield padded | {"lengths": torch.tensor(list(map(len, own["y"])))}

    def by_hand(self, model, batch, _):
        real = torch.arange(batch["y"].shape[1]) < batch["lengths"][:, None]
        errors = (model(batch["x"]) - batch["y"])[real]
        return {"loss": errors.square().mean(), "mae": errors.detach().abs().mean()}


class FewShot(Job, ls.FewShot):
    def columns(self):
        return {"x": torch.rand(ROWS, 784), "y": torch.arange(ROWS) % 64}

    def build_model(self):
        return mlp(64)

    def batches(self):
        x, random = self.columns()["x"], np.random.default_rng()
        while True:
            classes = [random.choice(64, 3, replace=False) for _ in range(self.batch_size)]
            rows = [[random.choice(ROWS // 64, 10, replace=False) * 64 + c for c in own] for own in classes]
            yield x[torch.from_numpy(np.array(rows))]

    def by_hand(self, model, batch, _):
        support, query = model(batch).split(5, 2)
        logits = -(query.flatten(1, 2)[:, :, None] - support.mean(2)[:, None]).square().sum(-1).flatten(0, 1)
        labels = torch.arange(3).repeat_interleave(5).repeat(len(batch))
        return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).sum()}


class Gan(Job, ls.Trainer):
    lr = 1e-5

    def columns(self):
        return {"x": torch.rand(ROWS, 784)}

    def build_model(self):
        return nn.ModuleDict({"critic": mlp(1), "maker": mlp(784, 64)})

    def build_optimizer(self, model):
        return {name: Job.build_optimizer(self, part) for name, part in model.items()}

    def step(self, model, batch, phase):
        made = model["critic"](model["maker"](torch.randn(len(batch["x"]), 64)))
        losses = F.softplus(-made) if phase == "maker" else F.softplus(made) + F.softplus(-model["critic"](batch["x"]))
        return {"loss": losses.mean()}

    by_hand = step


class Of(Multiclass):
    def batches(self):
        loader = self.loader()
        while True:
            yield from loader

    def loader(self):
        return DataLoader(TensorDataset(*self.columns().values()), self.batch_size, shuffle=True)

    def by_hand(self, model, batch, _=None):
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": (logits.argmax(1) == batch[1]).float().mean()}

    def trainer(self):
        fields = {"train_for": self.train_for, "eval_every": self.eval_every}
        return ls.Trainer.of(
            self.build_model(), self.by_hand, train=self.loader(), optimizer=torch.optim.Adam, **fields
        )


JOBS = {cls.__name__.lower(): cls for cls in (Multiclass, Multilabel, Supervised, Masked, Sequence, FewShot, Gan, Of)}
