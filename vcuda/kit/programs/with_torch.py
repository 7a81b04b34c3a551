"""PyTorch's programs."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from vcuda.kit.programs import Program
from vcuda.kit.programs.harness import host_work, profiled

torch.manual_seed(0)

# A graph holds only the addresses of its weights, so this keeps them from being freed.
_captured_work: list[Callable[[], Any]] = []


def sees_a_card() -> bool:
    return bool(torch.cuda.is_available())


def card_size() -> int:
    return int(torch.cuda.mem_get_info()[1])


def program(run: Callable[[], float]) -> Program:
    return Program(run, card_size, profiled(run))


def _trainer(model: Any, batches: Iterable[Any], device: str) -> Program:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def run() -> float:
        losses = []
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return float(sum(losses))

    return program(run)


def training(device: str) -> Program:
    """Twelve convolutions, with cuDNN's tuner on."""
    torch.backends.cudnn.benchmark = True
    batch, side = (64, 128) if device == "cuda" else (4, 16)
    layers, before = [], 3
    for width in (64, 128, 256, 512):
        for stride in (2, 1, 1):
            layers += [nn.Conv2d(before, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
            before = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000)]
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    model = nn.Sequential(*layers, *head).to(device)
    return _trainer(model, [(images.to(device), labels.to(device))], device)


def _small_model(device: str) -> tuple[Any, Any, Any]:
    """With images and labels on the host. It gives the same results in every run."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    return model.to(device), torch.randn(64, 3, 16, 16), torch.randint(10, (64,))


def exact_training(device: str) -> Program:
    model, *batch = _small_model(device)
    return _trainer(model, [batch] * 5, device)


def compiled(device: str) -> Program:
    model, *batch = _small_model(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    return _trainer(torch.compile(model, backend=backend), [batch], device)


def workers(device: str) -> Program:
    """Each pass forks its workers anew, from a process that is using the card."""
    model, *data = _small_model(device)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*data), 16, num_workers=2, pin_memory=device == "cuda"
    )
    return _trainer(model, loader, device)


def _captured(work: Callable[[], Any]) -> tuple[Any, Any]:
    """A graph of the work, and the tensor that each replay fills."""
    work()  # libraries set themselves up at their first call, which a capture forbids
    _captured_work.append(work)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = work()
    return graph, output


def graphs(device: str) -> Program:
    torch.set_grad_enabled(False)
    model, images, _ = _small_model(device)
    images = images.to(device)
    graph, output = _captured(lambda: model(images).abs().sum())

    def run() -> float:
        images.mul_(1.01)
        graph.replay()
        return float(output.item())

    return program(run)


def decode(device: str) -> Program:
    """A serving engine's loop. It queues a graph, a projection and a dozen small kernels, waits
    for the step before, and then does 3 ms of work on the host."""
    torch.set_grad_enabled(False)
    batch, width, vocabulary = 8, 2048, 128_000
    options: dict[str, Any] = {"device": device, "dtype": torch.float16}

    def weights(inputs: int, outputs: int) -> Any:
        return torch.randn(inputs, outputs, **options).mul_(inputs**-0.5)

    layers = [(weights(width, 4 * width), weights(4 * width, width)) for _ in range(8)]
    projection, state = weights(width, vocabulary), torch.randn(batch, width, **options)

    def forward() -> Any:
        hidden = state
        for up, down in layers * 16:
            hidden = hidden + nn.functional.silu(hidden @ up) @ down
            hidden = nn.functional.layer_norm(hidden, (width,))
        return hidden

    graph, hidden = _captured(forward)
    steps = collections.deque(
        (torch.cuda.Event(), torch.zeros(1, pin_memory=True)) for _ in range(2)
    )

    def run() -> float:
        graph.replay()
        logits = (hidden @ projection).float() / 0.8
        chances = torch.softmax(logits - logits.amax(-1, keepdim=True), -1)
        state.copy_(projection.T[chances.argmax(-1)] * width**0.5)
        (done, answer), (previous, previous_answer) = steps
        answer.copy_(chances.amax(-1).sum(0, keepdim=True), non_blocking=True)
        done.record()
        previous.synchronize()
        steps.rotate()
        host_work(3e-3)
        return float(previous_answer.item())

    return program(run)
