"""Two towers learn which items a user picks, with the rest of each batch as negatives."""

from collections import Counter
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lockstep as ls

CATALOGUE = [f"item-{number}" for number in range(1000)]


def picks(users=500, each=40):
    """Each user has a hidden taste, and picks different items that suit it."""
    rng = np.random.default_rng(0)
    liking = 2 * rng.normal(size=(users, 6)) @ rng.normal(size=(6, len(CATALOGUE)))
    chosen = np.argsort(-liking - rng.gumbel(size=liking.shape))[:, :each]
    names = np.array([f"user-{number}" for number in range(users)])
    return ls.data({"user": names.repeat(each), "item": np.array(CATALOGUE)[chosen.ravel()]})


class Towers(nn.Module):
    def __init__(self, users, items, width):
        super().__init__()
        self.user, self.item = (nn.Sequential(nn.Embedding(n, width), nn.Linear(width, width)) for n in (users, items))

    def forward(self, user):
        """The scores and indices of the ten best items in the whole catalogue. This is what an export holds."""
        items = self.item(torch.arange(self.item[0].num_embeddings, device=user.device))
        scores, best = (F.normalize(self.user(user)) @ F.normalize(items).T).topk(10)
        return {"scores": scores, "best": best}


class Retrieval(ls.Trainer):
    width: Annotated[int, "the size of an embedding"] = 16
    temperature: float = 0.1
    batch_size = 256
    lr = 0.03
    first_eval = "0step"
    monitor = "recall_at_10:max"

    def build_data(self):
        data = picks().encode("user", unknown="new user").encode("item", classes=CATALOGUE)
        parts = data.split(val=0.1, test=0.1, stratify="user")
        counts = Counter(parts["train"].values("item"))
        self.log_counts = torch.tensor([counts[item] + 1.0 for item in CATALOGUE]).log()
        return parts

    def build_model(self):
        return Towers(len(self.classes["user"]), len(CATALOGUE), self.width)

    def step(self, model, batch):
        users = ls.gather(F.normalize(model.user(batch["user"])))
        items, picked = ls.gather(F.normalize(model.item(batch["item"]))), ls.gather(batch["item"])
        # A popular item is a negative more often, which would otherwise count against it.
        logits = users @ items.T / self.temperature - self.log_counts.to(users.device)[picked]
        rows = torch.arange(len(users), device=users.device)
        twins = (picked[:, None] == picked) & (rows[:, None] != rows)  # A row's own item is no negative.
        return {"loss": F.cross_entropy(logits.masked_fill(twins, -torch.inf), rows)}

    def eval_step(self, model, batch):
        return {"recall_at_10": (model(batch["user"])["best"] == batch["item"][:, None]).any(1)}

    def predict_step(self, model, batch):
        found = model(batch["user"])
        return {"items": [[CATALOGUE[i] for i in row] for row in found["best"].tolist()], "scores": found["scores"]}


if __name__ == "__main__":
    ls.main(Retrieval)
