"""The heads without which GPT-2 cannot copy a repeated run of random tokens."""

import torch

import hookpatch as hp

model = hp.wrap("gpt2")
tokens = torch.randint(1000, 20000, (8, 16), generator=torch.Generator().manual_seed(0))
inputs = torch.cat([torch.full((8, 1), model.tokenizer.bos_token_id), tokens, tokens], dim=1)

first, repeat = hp.loss(at=slice(2, 17)), hp.loss(at=slice(18, None))
losses = [hp.score(model, inputs, metric).mean().item() for metric in (first, repeat)]
print(f"loss: {losses[0]:.1f} the first time, {losses[1]:.1f} the second")
assert losses[1] < losses[0] / 5

heads = hp.ablation_sweep(model, inputs, repeat, fill="mean", site="head", layers=range(4, 8))
print(heads)
# 4.11 attends to the previous token, and tells the induction heads 5.1 and 5.5 what came before.
assert {"attn_L4_H11", "attn_L5_H1"} <= set(heads.top(5)["name"])
