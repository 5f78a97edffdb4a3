"""Models that tests share, and a snapshot of the state that a call must not modify."""

import functools

import torch
import transformers

import hookpatch as hp

from support.zoo import build_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODERS = [
    *("gpt2", "opt", "mistral", "gemma2", "gpt_neox", "gpt_oss", "bloom"),
    *("mamba", "jamba", "gemma4_text"),
]
"""Families whose caches and positions work in different ways."""


@functools.cache
def load_pretrained(name):
    return hp.wrap(name)


@functools.cache
def get_shared_model(family):
    """Return a cached tiny random model. Tests share it, so they must not modify it."""
    return hp.wrap(build_tiny_model(family))


def snapshot_state(root):
    """Return the module, parameter and global state that a call must leave unchanged."""
    modules = [
        (
            list(m._forward_hooks),
            list(m._forward_pre_hooks),
            m.training,
            vars(m).get("forward"),
            "generate" in vars(m),
        )
        for m in root.modules()
    ]
    weights = [(p.requires_grad, p.grad is None, p._version) for p in root.parameters()]
    config = root.config.to_dict() if hasattr(root, "config") else None
    torch_state = (
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        torch._C._len_torch_function_stack(),
    )
    return modules, weights, config, torch_state, transformers.AttentionInterface.get_interface


def build_model_with_tokenizer(name, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    return hp.wrap(build_tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
