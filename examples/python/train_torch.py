"""Trains a small CNN under torchrun. Each rank's share of a batch follows its speed."""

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


def main() -> None:
    args = fashion_mnist.flags(__doc__).parse_args()
    training, test, classes = fashion_mnist.read(args.data, args.samples)
    dataset = TensorDataset(*as_tensors(training))
    images, labels = as_tensors(test)

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    torch.manual_seed(0)
    model, limit = make_model(classes).to(device), None
    if on_gpu:
        torch.cuda.set_device(device)
        limit = yoke.torch.largest_batch(
            lambda n: model(torch.zeros(n, 1, 28, 28, device=device)).sum().backward(), args.batch
        )
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(ddp.parameters(), lr=0.005)

    loader = yoke.torch.Loader(ddp, dataset, global_batch=args.batch, limit=limit)
    for _ in range(args.epochs):
        for step in loader:
            optimizer.zero_grad()
            for (x, y), weight in step:
                torch.autograd.backward(cross_entropy(ddp(x.to(device)), y.to(device)) * weight)
            optimizer.step()

    if dist.get_rank() == 0:
        with torch.no_grad():
            guesses = torch.cat(
                [model(x.to(device)).argmax(1).cpu() for x in torch.split(images, 256)]
            )
        print(f"{loader.report()}\ntest accuracy {(guesses == labels).float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
