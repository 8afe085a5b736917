"""Trains a small CNN, alone or under torchrun. Each rank's share of a batch follows its speed."""

import os

import fashion_mnist
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import yoke.torch


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, classes),
    )


def as_tensors(samples: fashion_mnist.Samples) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(samples[0])[:, None] / 255, torch.from_numpy(samples[1]).long()


def accuracy(model: nn.Module, loader: yoke.torch.Loader, device: torch.device) -> float:
    total, samples = 0.0, 0
    with torch.no_grad():
        for step in loader:
            for (x, y), _ in step:
                guesses = model(x.to(device)).argmax(1)
                step.record((guesses == y.to(device)).float().mean(), "accuracy")
            total += step.mean("accuracy") * sum(step.shares)
            samples += sum(step.shares)
    return total / samples


def main() -> None:
    args = fashion_mnist.flags(__doc__).parse_args()
    training, test, classes = fashion_mnist.read(args.data, args.samples)

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
    torch.manual_seed(0)
    model, limit = make_model(classes).to(device), None
    if on_gpu:
        torch.cuda.set_device(device)
        limit = yoke.torch.largest_batch(
            lambda n: model(torch.zeros(n, 1, 28, 28, device=device)).sum().backward(), args.batch
        )
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    loader = yoke.torch.Loader(model, TensorDataset(*as_tensors(training)), args.batch, limit)
    for _ in range(args.epochs):
        for step in loader:
            optimizer.zero_grad()
            for (x, y), weight in step:
                torch.autograd.backward(cross_entropy(model(x.to(device)), y.to(device)) * weight)
            optimizer.step()

    test_loader = yoke.torch.Loader(model, TensorDataset(*as_tensors(test)), args.batch, limit)
    score = accuracy(model.eval(), test_loader, device)
    if os.environ.get("RANK", "0") == "0":
        print(f"{loader.report()}\ntest accuracy {score:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
