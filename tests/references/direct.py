"""A reference for the direct effect of a vector, using neither gradients nor a frozen norm.

The final norm divides by the magnitude of its input. The logits of the vector alone, minus the
logits of zero, are therefore its direct effect at its own magnitude. The ratio of the two
magnitudes rescales that to the magnitude of the actual residual stream.
"""

import torch


def compute_direct_effect(reference, ids, vector, metric, centres, last=3):
    """`centres` is true if the final norm subtracts the mean, as LayerNorm does."""
    [states] = reference.read_activations(ids, "resid_post", last)

    def compute_metric(state):
        logits = reference.run_patched(ids, state.expand_as, [("resid_post", last, None, [-1])])[-1]
        config = reference.model.config.get_text_config()
        caps = (
            getattr(config, name, None) for name in ("final_logit_softcapping", "logits_soft_cap")
        )
        cap = next(filter(None, caps), None)
        return metric(cap * torch.atanh(logits.double() / cap) if cap else logits)

    def compute_norm(state):
        return (state - centres * state.mean()).norm()

    norm_ratio = compute_norm(vector) / compute_norm(states[-1])
    return float(norm_ratio * (compute_metric(vector / norm_ratio) - compute_metric(0 * vector)))
