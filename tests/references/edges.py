"""Reference path patching and edge patching with raw PyTorch hooks, one prompt per forward pass."""

from contextlib import ExitStack

import torch

from references.hooks import Reference, hook_input, hook_output


def patch_paths(reference, target, source, sender, receivers, freeze_mlps=False):
    """Return the logits with only the paths from `sender` to `receivers` taken from `source`.

    Sites are given as in `Reference`. If `receivers` is empty, the receiver is the logits.
    """
    layers, recorded = range(len(reference.blocks)), {}
    frozen = [(kind, layer) for layer in layers for kind in ["head", *["mlp_out"] * freeze_mlps]]
    baseline = {site: reference.read_activations(target, *site)[0] for site in frozen}
    sender_activations = reference.read_activations(source, *sender[:2])
    with ExitStack() as stack:
        for site in {receiver[:2] for receiver in receivers}:
            record = lambda x, site=site: recorded.setdefault(site, x.clone())  # noqa: E731
            stack.enter_context(reference.hook_site(*site, record))
        for site in frozen:
            stack.enter_context(reference.hook_site(*site, lambda x, site=site: baseline[site]))
        stack.enter_context(
            reference.hook_site(
                *sender[:2], reference.make_patch_fn(sender_activations, *sender[2:])
            )
        )
        logits = reference.compute_logits(target)
    with ExitStack() as stack:
        for kind, layer, unit, positions in receivers:
            write = reference.make_patch_fn([recorded[kind, layer]], unit, positions)
            stack.enter_context(reference.hook_site(kind, layer, write))
        return reference.compute_logits(target) if receivers else logits


class EdgeReference:
    """Ablates edges of GPT-2, GPT-NeoX, Llama, Gemma 2 or OLMo 2, using hard-coded module paths."""

    def __init__(self, model):
        self.reference, self.config = Reference(model), model.config
        self.kind, self.heads = model.config.model_type, model.config.num_attention_heads
        self.kv_heads = getattr(model.config, "num_key_value_heads", self.heads)

    def get_block_modules(self, block):
        """Return the norms before and after attention, and the MLP's first and last modules."""
        if self.kind == "gpt2":
            return block.ln_1, None, block.ln_2, block.mlp
        if self.kind == "gemma2":
            norms = block.pre_feedforward_layernorm, block.post_feedforward_layernorm
            return block.input_layernorm, block.post_attention_layernorm, *norms
        if self.kind == "olmo2":
            return (
                torch.clone,
                block.post_attention_layernorm,
                block.mlp,
                block.post_feedforward_layernorm,
            )
        return block.input_layernorm, None, block.post_attention_layernorm, block.mlp

    def get_head_projection(self, block, part, head):
        """Return the projection that computes one head's q, k or v, and the head's output slice."""
        if self.kind == "gpt2":
            projection, index, count = (
                block.attn.c_attn,
                "qkv".index(part) * self.heads + head,
                3 * self.heads,
            )
        elif self.kind == "gpt_neox":
            projection, index, count = (
                block.attention.query_key_value,
                3 * head + "qkv".index(part),
                3 * self.heads,
            )
        else:
            projection, index = getattr(block.self_attn, f"{part}_proj"), head
            count = self.heads if part == "q" else self.kv_heads
        size = len(projection.bias if self.kind == "gpt2" else projection.weight) // count
        return projection, slice(index * size, (index + 1) * size)

    def run(self, ids, cut=(), outside=None, gradients=False):
        """Return the logits and each writer's output, with `cut` edges reading from `outside`.

        If `cut` is a dict, it maps each edge to the fraction ablated: a scalar or one per position.
        """
        terms, blocks = {}, self.reference.blocks
        fractions = cut if isinstance(cut, dict) else dict.fromkeys(map(tuple, cut), 1)

        def get_reader_input(target, part, stream):
            incoming = {
                s: fraction for (s, t, p), fraction in fractions.items() if (t, p) == (target, part)
            }
            return stream + sum(
                fraction * (outside[s] - terms[s]) for s, fraction in incoming.items()
            )

        with ExitStack() as stack:
            stack.enter_context(hook_input(blocks[0], lambda x: terms.setdefault("input", x)))
            for layer, block in enumerate(blocks):
                self._hook_block(stack, layer, block, terms, get_reader_input)
            stack.enter_context(
                hook_output(blocks[-1], lambda x: get_reader_input("logits", "", x))
            )
            return self.reference.compute_logits(ids, gradients=gradients), terms

    def _hook_block(self, stack, layer, block, terms, seen_by):
        pre_norm, post_norm, mlp_first, mlp_last = self.get_block_modules(block)
        output_projection, block_inputs = self.reference.get_output_projection(block), []

        def record_head_outputs(z):
            weight = output_projection.weight if self.kind == "gpt2" else output_projection.weight.T
            scale = 1
            if post_norm is not None:
                gain = post_norm.weight + (self.kind == "gemma2")
                scale = (
                    gain
                    * (
                        output_projection.forward(z).square().mean(-1, keepdim=True)
                        + self.config.rms_norm_eps
                    ).rsqrt()
                )
            for head, (own, rows) in enumerate(
                zip(z.chunk(self.heads, -1), weight.chunk(self.heads), strict=True)
            ):
                terms[f"attn_L{layer}_H{head}"] = own @ rows * scale
            return z

        stack.enter_context(hook_input(block, lambda x: block_inputs.append(x) or x))
        for part, count in zip("qkv", (self.heads, self.kv_heads, self.kv_heads), strict=True):
            for head in range(count):
                name = f"attn_L{layer}_{'H' if count == self.heads else 'KV'}{head}"
                projection, own = self.get_head_projection(block, part, head)

                def recompute_head_input(x, name=name, part=part, projection=projection, own=own):
                    x[..., own] = projection.forward(
                        pre_norm(seen_by(name, part, block_inputs[0]))
                    )[..., own]
                    return x

                stack.enter_context(hook_output(projection, recompute_head_input))
        stack.enter_context(hook_input(output_projection, record_head_outputs))
        stack.enter_context(hook_input(mlp_first, lambda x: seen_by(f"mlp_L{layer}", "", x)))
        stack.enter_context(hook_output(mlp_last, lambda x: terms.setdefault(f"mlp_L{layer}", x)))

    def ablate_edges(self, clean, corrupted, cut, share=1):
        """Return the clean run's last logits with `cut` edges corrupted by the fraction `share`."""
        clean_terms, corrupted_terms = self.run(clean)[1], self.run(corrupted)[1]
        outside = {
            name: clean_terms[name].lerp(corrupted_terms[name], share) for name in clean_terms
        }
        return self.run(clean, cut, outside)[0][-1]
