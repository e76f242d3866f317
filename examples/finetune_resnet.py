"""Fine-tunes a pretrained ResNet-50 on a folder of pictures: first a new head, then the backbone too, then a test."""

import random
from pathlib import Path
from typing import Annotated

import PIL.Image
import torch
from fashion import CLASSES, FOLDER, read_fashion
from transformers import AutoModelForImageClassification

import lockstep as ls

PICTURES = "data/fashion-pictures"
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def write_pictures(fashion, count=1500):
    rows, partial = read_fashion(fashion, "train"), Path(f"{PICTURES}.partial")
    for number, (image, label) in enumerate(zip(rows["image"][:count], rows["label"][:count], strict=True)):
        (partial / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(image[0]).save(partial / CLASSES[label] / f"{number}.png")
    partial.rename(PICTURES)


def flip(row):
    return {**row, "image": row["image"].flip(2)} if random.random() < 0.5 else row


class Finetune(ls.Classification):
    pictures: Annotated[str, "a folder with a folder for each class"] = PICTURES
    fashion: Annotated[str, "Fashion-MNIST's folder, from which the default pictures are written"] = FOLDER
    pretrained: Annotated[str, "the name or folder of a transformers model"] = "microsoft/resnet-50"
    size: Annotated[int, "the side of a picture, in pixels"] = 224
    frozen: Annotated[bool, "train only the head; the stages set it"] = False
    head_lr: Annotated[float, "the learning rate of the first stage"] = 5e-3
    train_for = "2ep"
    batch_size = 32
    lr = 5e-5
    monitor = "accuracy:max"

    def splits(self):
        if self.pictures == PICTURES and not Path(PICTURES).exists():
            write_pictures(self.fashion)
        return ls.read(self.pictures, size=self.size).augment(flip).split(val=0.1, test=0.25, stratify="label")

    def build_data(self):
        return {name: data for name, data in self.splits().items() if name != "test"}

    def build_model(self):
        model = AutoModelForImageClassification.from_pretrained(
            self.pretrained, id2label=dict(enumerate(self.classes["label"])), ignore_mismatched_sizes=True
        )
        if self.frozen:
            ls.freeze(model.base_model)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # The head has learned on the pretrained statistics.
                ls.freeze(module)
        return model.to(memory_format=torch.channels_last)

    def build_schedule(self, optimizer):
        return ls.schedules.warmup("0.2ep").then(ls.schedules.cosine())

    def forward(self, model, batch):
        mean, std = IMAGENET.to(batch["image"].device)
        return model((batch["image"] / 255 - mean) / std)


def stages(run, **fields):
    """Each stage starts from the best checkpoint of the one before."""
    whole = Finetune(**fields)
    run.fit("head", Finetune(**fields | {"frozen": True, "lr": whole.head_lr}))
    run.fit("whole", whole)
    run.evaluate("test", whole, whole.splits()["test"])


if __name__ == "__main__":
    ls.main(Finetune, stages=stages)
