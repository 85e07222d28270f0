"""whole_job.py's peer. Given IMAGES MODEL SIZE RECIPE, it prints the test accuracy.

Neither timm nor pytorch-metric-learning has a center loss, so it is written out here.
"""

import json
import sys
from itertools import chain, islice, repeat
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main(images: str, name: str, size: int, recipe: dict[str, Any]) -> float:
    torch.manual_seed(recipe["seed"])
    backbone = timm.create_model(name, pretrained=True, num_classes=0)
    told = backbone.pretrained_cfg
    prepare = transforms.Compose(
        [
            transforms.Resize((size, size)),
            transforms.ToTensor(),
            transforms.Normalize(told["mean"], told["std"]),
        ]
    )
    train, test = (
        datasets.ImageFolder(f"{images}/{x}", prepare) for x in ("train", "test")
    )
    width = backbone.head_hidden_size
    classifier = nn.Linear(width, len(train.classes))
    net = nn.Sequential(backbone, classifier).to(memory_format=torch.channels_last)
    centers = torch.zeros(len(train.classes), width)
    started = torch.zeros(len(train.classes), dtype=torch.bool)
    optimizer = torch.optim.Adam(
        net.parameters(),
        recipe["rate"],
        weight_decay=recipe["weight_decay"],
        fused=True,
    )

    def rate(step: int) -> float:
        share = (step + 1) / recipe["steps"]
        drops = sum(share > each for each in recipe["drop_at"])
        return float(min(share / recipe["warmup"], 1) * 0.1**drops)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    loading: dict[str, Any] = {"num_workers": 1, "persistent_workers": True}
    loader = DataLoader(train, recipe["batch_size"], True, drop_last=True, **loading)
    for batch, labels in islice(chain.from_iterable(repeat(loader)), recipe["steps"]):
        with torch.autocast("cpu", torch.bfloat16, recipe["precision"] == "bf16"):
            features = backbone(batch.to(memory_format=torch.channels_last)).float()
        same = labels[:, None] == labels
        new = ~started[labels]  # A center starts at its first batch's mean.
        means = same.float() @ features.detach() / same.sum(1, keepdim=True)
        centers[labels[new]], started[labels] = means[new], True
        residuals = features - centers[labels]
        loss = nn.functional.cross_entropy(classifier(features), labels)
        loss += recipe["loss_weight"] / 2 * residuals.square().sum(1).mean()
        rates = recipe["alpha"] / (1 + same.sum(1, keepdim=True))
        centers.index_add_(0, labels, residuals.detach() * rates)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    net.eval()
    with torch.inference_mode():
        right = sum(
            int(
                (
                    net(batch.to(memory_format=torch.channels_last)).argmax(1) == labels
                ).sum()
            )
            for batch, labels in DataLoader(test, 128, **loading)
        )
    return right / len(test)


if __name__ == "__main__":
    images, name, size, recipe = sys.argv[1:]
    print(main(images, name, int(size), json.loads(recipe)))
