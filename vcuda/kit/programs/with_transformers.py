"""Hugging Face's models, with random weights: nothing is downloaded."""

from typing import Any

import torch
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

from vcuda.kit.programs import Program
from vcuda.kit.programs.with_torch import program, sees_a_card

__all__ = ["bert", "generate", "sees_a_card"]


def _for_inference(kind: Any, configuration: Any, device: str) -> Any:
    torch.set_grad_enabled(False)
    with torch.device(device):
        model = kind(configuration).eval()
    return model.half() if device == "cuda" else model


def bert(device: str) -> Program:
    """BERT base, on one sequence of 128 tokens."""
    configuration = BertConfig(num_hidden_layers=12 if device == "cuda" else 1)
    model = _for_inference(BertModel, configuration, device)
    tokens = torch.randint(configuration.vocab_size, (1, 128))
    return program(lambda: float(model(tokens.to(device)).pooler_output.float().abs().sum()))


def generate(device: str) -> Program:
    """Eight tokens, chosen greedily by a Llama of 270 million weights."""
    configuration = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_hidden_layers=16 if device == "cuda" else 1,
    )
    model = _for_inference(LlamaForCausalLM, configuration, device)
    prompt = torch.randint(3, configuration.vocab_size, (1, 32)).to(device)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    mask = torch.ones_like(prompt)
    return program(
        lambda: float(model.generate(prompt, attention_mask=mask, **options)[0, -8:].sum())
    )
