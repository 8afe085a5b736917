"""A Sharded GPT-2 of 32 layers, with tied embeddings, gets the weights of one process."""

from pathlib import Path

import peft
import torch
import transformers
from ranks import on_ranks
from test_sharded import assert_same
from torch import nn

from yoke.torch import Loader, Sharded

TOKENS = torch.randint(20, [12, 5], generator=torch.Generator().manual_seed(0))
CONFIG = {"n_layer": 32, "n_embd": 8, "n_head": 2, "vocab_size": 20, "n_positions": 5}
CONFIG |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}


def make_gpt2(**changes: int) -> nn.Module:
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**CONFIG | changes)).double()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, **options: object) -> None:
    steps = ([(batch, 1)] for batch in TOKENS.split(6))
    if isinstance(model, Sharded):
        steps = Loader(model, TOKENS, 6, shuffle=False, **options)
    for step in steps:
        optimizer.zero_grad()
        for x, weight in step:
            logits = model(x).logits[:, :-1]  # The model's own loss is in float32.
            (nn.functional.cross_entropy(logits.mT, x[:, 1:]) * weight).backward()
        optimizer.step()


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


def with_lora() -> None:
    def make(use_reentrant: bool) -> nn.Module:
        model = make_gpt2(n_layer=3)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        model.enable_input_require_grads()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))

    for use_reentrant in True, False:
        plain, model = make(use_reentrant), Sharded(make(use_reentrant))
        train(plain, adamw(plain))
        train(model, adamw(model), shares=[2, 1])
        assert_same(model, plain)


def on_two_ranks(rank: int, folder: Path) -> None:
    plain, model = make_gpt2(), Sharded(make_gpt2(), memory=[840_000, 350_000][rank])
    train(plain, adamw(plain))
    train(model, optimizer := adamw(model), shares=[1, 2], limit=2)
    assert_same(model, plain)
    model.save(folder, optimizer)
    with_lora()


def on_three_ranks(rank: int, folder: Path) -> None:
    plain = make_gpt2()
    optimizer = adamw(plain)
    for _ in range(2):
        train(plain, optimizer)
    with torch.device("meta"):
        empty = make_gpt2()
    memory = [720_000, 330_000, 330_000][rank]
    model = Sharded(empty, memory=memory, initialize=empty._init_weights)
    model.load(folder, optimizer := adamw(model))
    train(model, optimizer, shares=[3, 2, 1])
    assert_same(model, plain)


def test_weights_match_with_lora_and_after_a_resume_on_other_ranks(tmp_path: Path) -> None:
    on_ranks(2, on_two_ranks, tmp_path)
    on_ranks(3, on_three_ranks, tmp_path)
