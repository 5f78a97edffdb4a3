"""Reference patching with raw PyTorch hooks, one prompt and one cell per forward pass.

No code is shared with hookpatch. Modules are found by name, whereas hookpatch traces data flow.
"""

import inspect
import re
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import nn

# Module paths inside a block. The first pattern that matches a module is used.
OUTPUT_PROJECTION_PATTERNS = [
    r"(.*\.)?(o_proj|out_proj|o_b_proj|Wo|attention_out)(\.linear)?",
    r"(attn|attention|self_attn|self_attention|multi_head_attention)\.(c_proj|dense|proj)",
    r"attention\.output\.dense",
    r"layer\.0\.SelfAttention\.o|attention\.out_lin",
    r"self_attention",
]
MLP_PATTERNS = [
    r"fc2|output\.dense|mlp\.dense_4h_to_h|ffn\.down_proj|ff\.layer_2|.*DenseReluDense",
    r"mlp|feed_forward|ffn|mlp_block|block_sparse_moe|shared_mlp|moe|mixer",
]
MIXER_PATTERNS = [r"conv|mamba|linear_attn"]
# If an MLP reads earlier tokens or passes on state, patching its output does not patch its input.
MLP_NORMS = {"rwkv": "ln2", "zaya": "post_attention_layernorm"}


def get_first_tensor(value):
    return value if torch.is_tensor(value) else value[0]


def hook_output(module, edit):
    def hook(module, args, output):
        if torch.is_tensor(output):
            return edit(output)
        values = [edit(output[0]), *output[1:]]
        return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)

    return module.register_forward_hook(hook)


def hook_input(module, edit):
    def hook(module, args, kwargs):
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": edit(kwargs["hidden_states"])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def find_blocks(model):
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    layer_count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    candidates = [m for name, m in model.named_modules() if m in lists and "vision" not in name]
    candidates = [m for m in candidates if len(m) == layer_count] or candidates
    return max(candidates, key=lambda m: sum(p.numel() for p in m.parameters()))


def find_modules(block, patterns):
    for pattern in patterns:
        matches = [
            module
            for name, module in block.named_modules()
            if re.fullmatch(pattern, name) and not re.search("cross|encoder_attn|expert", name)
        ]
        if matches:
            return matches
    raise LookupError(f"The reference finds none of {patterns} in {type(block).__name__}.")


class Reference:
    """Reads and patches sites. A cell is a list of (kind, layer, unit, positions); None is all."""

    def __init__(self, model, blocks=None):
        self.model, self.blocks = model, blocks or find_blocks(model)

    def compute_logits(self, inputs, gradients=False):
        if not isinstance(inputs, dict):
            inputs = {self.model.main_input_name: torch.as_tensor(inputs)[None]}
        cache = {"use_cache": False} if self.model.can_generate() else {}
        with torch.set_grad_enabled(gradients):
            return self.model(**inputs, **cache).logits[0]

    def read_activations(self, inputs, kind, layer):
        """Return the `[pos, ...]` activations of each module that belongs to a site."""
        activations = []
        with self.hook_site(kind, layer, lambda x: activations.append(x.clone()) or x):
            self.compute_logits(inputs)
        assert activations, f"The reference never reached {kind} in layer {layer}."
        return activations

    def run_patched(self, target, source, cell):
        """Return the logits of `target` with `cell` patched from `source`, a prompt or function."""
        with ExitStack() as stack:
            edits = []
            for kind, layer, unit, positions in cell:
                values = source if callable(source) else self.read_activations(source, kind, layer)
                edits.append((kind, layer, self.make_patch_fn(values, unit, positions)))
            for kind, layer, edit in edits:
                stack.enter_context(self.hook_site(kind, layer, edit))
            return self.compute_logits(target)

    @staticmethod
    def make_patch_fn(values, unit, positions):
        def write_values(x):
            new, x = values(x) if callable(values) else values.pop(0), x.clone()
            for pos in range(len(x)) if positions is None else positions:
                index = pos if unit is None else (pos, unit)
                x[index] = new[index]
            return x

        return write_values

    def get_head_count(self, layer):
        config = self.model.config.get_text_config(decoder=True)
        per_layer = getattr(config, "num_attention_heads_per_layer", None)
        return per_layer[layer] if per_layer else config.num_attention_heads

    @contextmanager
    def hook_site(self, kind, layer, edit):
        """Apply `edit` to a site. The batch size is 1, and `edit` receives `[pos, ...]`."""

        def edit_by_token(x):
            return edit(x.reshape(-1, x.shape[-1])).reshape(x.shape)

        def edit_by_head(x):
            return edit(
                x.reshape(-1, self.get_head_count(layer), x.shape[-1] // self.get_head_count(layer))
            ).reshape(x.shape)

        block = None if layer is None else self.blocks[layer]
        with ExitStack() as stack:
            if kind in ("q", "k", "v", "pattern", "mask"):
                stack.enter_context(self._hook_attention(block, kind, edit))
            elif kind == "embed":
                stack.enter_context(hook_output(self.model.get_input_embeddings(), edit_by_token))
            elif kind in ("resid_pre", "resid_post"):
                stack.enter_context(
                    (hook_input if kind == "resid_pre" else hook_output)(block, edit_by_token)
                )
            elif kind in ("mlp_in", "resid_mid"):
                self._hook_mlp_input(stack, block, kind, edit_by_token)
            elif kind == "head":
                stack.enter_context(hook_input(self.get_output_projection(block), edit_by_head))
            elif kind == "attn_out":
                stack.enter_context(hook_output(self.get_output_projection(block), edit_by_token))
            elif kind == "mixer_out":
                [mixer] = find_modules(block, MIXER_PATTERNS)
                stack.enter_context(hook_output(mixer, edit_by_token))
            elif kind == "neuron":
                linears = [
                    m for m in find_modules(block, MLP_PATTERNS)[0].modules() if _is_linear(m)
                ]
                down_projections = [
                    m
                    for m in linears
                    if _get_output_width(m) == self.model.get_input_embeddings().weight.shape[1]
                ]
                stack.enter_context(hook_input((down_projections or linears)[-1], edit_by_token))
            else:
                assert kind == "mlp_out"
                for module in find_modules(block, MLP_PATTERNS):
                    stack.enter_context(hook_output(module, edit_by_token))
            yield

    def _hook_mlp_input(self, stack, block, kind, edit):
        norm, changes = block.get_submodule(MLP_NORMS[self.model.config.model_type]), []

        def edit_and_record(x):
            changes.append(edit(x) - x)
            return x + changes[0]

        if kind == "resid_mid" and hasattr(block, "post_attention_residual_scale"):
            stack.enter_context(hook_output(block.post_attention_residual_scale, edit))
            return
        stack.enter_context(hook_input(norm, edit_and_record))
        if kind == "resid_mid":
            stack.enter_context(hook_output(block, lambda x: x + changes[0]))

    def get_output_projection(self, block):
        matches = find_modules(block, OUTPUT_PROJECTION_PATTERNS)
        paths = {module: name for name, module in block.named_modules()}
        return ([m for m in matches if re.search("att|mixer", paths[m])] or matches)[0]

    @contextmanager
    def _hook_attention(self, block, kind, edit):
        """Patch the eager attention function of the block's source file, or else its softmax."""
        block_modules = set(block.modules())
        classes = {
            type(m)
            for m in block_modules
            if "attention_interface" in inspect.getsource(type(m).forward)
        }
        source_modules = {sys.modules[cls.__module__] for cls in classes}

        def edit_heads_first(x):
            return edit(x[0].transpose(0, 1)).transpose(0, 1)[None]

        def wrap_attention(eager):
            def attention(module, query, key, value, *args, **kwargs):
                if module not in block_modules:
                    return eager(module, query, key, value, *args, **kwargs)
                operands = {"q": query, "k": key, "v": value}
                q, k, v = (
                    edit_heads_first(x) if name == kind else x for name, x in operands.items()
                )
                if kind == "mask":
                    args = edit_heads_first(args[0]), *args[1:]
                output, weights = eager(module, q, k, v, *args, **kwargs)
                if kind == "pattern":
                    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
                    edited = edit_heads_first(weights).masked_fill(
                        weights == 0, 0
                    )  # Reapply the mask.
                    output = (edited @ v).transpose(1, 2).contiguous()
                return output, weights

            return attention

        with ExitStack() as stack:
            for source_module in source_modules:
                attention = wrap_attention(source_module.eager_attention_forward)
                stack.enter_context(
                    mock.patch.object(source_module, "eager_attention_forward", attention)
                )
            if not source_modules and kind == "pattern":
                stack.enter_context(_hook_softmax(block, edit_heads_first))
            yield


@contextmanager
def _hook_softmax(block, edit):
    running, softmax = [], nn.functional.softmax

    def run_edited_softmax(x, *args, **kwargs):
        y = softmax(x, *args, **kwargs)
        is_pattern = running and y.ndim > 2 and y.shape[-1] == y.shape[-2]
        return edit(y.reshape(1, -1, *y.shape[-2:])).reshape(y.shape) if is_pattern else y

    with (
        block.register_forward_pre_hook(lambda *_: running.append(True)),
        block.register_forward_hook(lambda *_: running.clear()),
        mock.patch.object(nn.functional, "softmax", run_edited_softmax),
    ):
        yield


def _is_linear(module):
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _get_output_width(linear):
    return getattr(linear, "out_features", None) or linear.nf


def generate_greedy(reference, ids, steps, edits=(), stop=None):
    """Decode greedily without a KV cache. Each edit is (kind, layer, function of `[pos, ...]`)."""
    ids, generated_ids = list(map(int, ids)), []
    while len(generated_ids) < steps and stop not in generated_ids:
        with ExitStack() as stack:
            for edit in edits:
                stack.enter_context(reference.hook_site(*edit))
            generated_ids.append(int(reference.compute_logits(ids + generated_ids)[-1].argmax()))
    return generated_ids


def estimate_derivative(function, step=1e-2):
    return float(function(step) - function(-step)) / (2 * step)
