import json
import os
import sys

import torch
from torch import nn

DEVICE = os.environ["DEVICE"]


def make():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    return model.to(DEVICE), torch.randn(64, 3, 16, 16), torch.randint(10, (64,))


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def training():
    model, *batch = make()
    return train(model, [batch] * 50)


def compiled():
    model, *batch = make()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    return train(torch.compile(model, backend=backend), [batch] * 10)


def workers():
    model, *data = make()
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*data), 8, num_workers=2, pin_memory=DEVICE == "cuda"
    )
    return train(model, loader) + train(model, loader)


@torch.no_grad()
def graphs():
    model, images, _ = make()
    images, graph, sums = images.to(DEVICE), torch.cuda.CUDAGraph(), []
    model(images)
    with torch.cuda.graph(graph):
        output = model(images).abs().sum()
    for _ in range(50):
        images.mul_(1.01)
        graph.replay()
        sums.append(output.item())
    return sums


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    results = {f.__name__: f for f in (training, compiled, workers, graphs)}[sys.argv[1]]()
    total = torch.cuda.mem_get_info()[1] if DEVICE == "cuda" else None
    print(json.dumps({"results": results, "total": total}))
