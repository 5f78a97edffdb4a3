"""`wrap` and `Model`: a lightweight handle on a module and its tokenizer."""

import functools
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from os import PathLike
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
lazy from transformers import PreTrainedTokenizerBase

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.ends import get_lens_unsupported_reason, unembed_states
from hookpatch.adapters.layout import Layout
from hookpatch.adapters.loading import load_pretrained, resolve_tokenizer
from hookpatch.adapters.modules import list_executed_sites, resolve_path_site
from hookpatch.adapters.probe import build_default_example
from hookpatch.adapters.sizes import Sizes, get_sizes
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.wrapper import DECODER_INPUT_IDS, INPUT_IDS, Batch, ModelWrapper, get_logits
from hookpatch.backends.unsharding import validate_parallelism
from hookpatch.check import CheckReport, check_model
from hookpatch.errors import HookpatchError, InputError, SiteError, validate_choice
from hookpatch.generation import generate_continuations
from hookpatch.hooks.paths import expand_glob, is_glob, parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite, apply_basis, remove_basis
from hookpatch.hooks.sites import Site
from hookpatch.hooks.state import set_context_variable
from hookpatch.hooks.tensors import convert_to_tensor, map_tensors
from hookpatch.hooks.undo_log import cache_per_call, restore_state_on_error
from hookpatch.inputs.chats import validate_template_kwargs
from hookpatch.inputs.encoder import Encoder, Inputs
from hookpatch.inputs.examples import Examples, group_indices
from hookpatch.inputs.positions import Prompt
from hookpatch.utils import compat
from hookpatch.utils.provenance import Precision

PADDING_MASK: ContextVar[Tensor | None] = ContextVar("hookpatch_real_tokens", default=None)
"""The current call's padding mask, for a `HookManager` on a model without `attention_mask`."""

_TEXT_INPUT_KEYS = {
    INPUT_IDS,
    DECODER_INPUT_IDS,
    "token_type_ids",
    "attention_mask",
    "position_ids",
}


class UntraceableError(SiteError, InputError):
    """No input is available on which the model can be traced."""


def wrap(
    model: str | PathLike | nn.Module | Model,
    tokenizer: PreTrainedTokenizerBase | str | None = None,
    *,
    bos: bool | None = None,
    layout: Layout | None = None,
    precision: Precision | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **from_pretrained_kwargs: Any,
) -> Model:
    """Return a `Model`, a handle that caches a module's validated structure. Wrap a model once.

    Args:
        model: A hub name, a directory, or a loaded module, which is not modified. A name loads the
            architecture that its checkpoint declares, from safetensors. On the CPU it loads in
            float32, and on an accelerator in the checkpoint's dtype. A LoRA adapter's name or
            directory loads its base model with the adapter.
        tokenizer: A tokenizer or its name. The default is the one saved with the model.
        bos: True always prepends a BOS token to text, and False never does.
        layout: Names the parts of a transformer that cannot be inferred.
        precision: The arithmetic of analyses on a 16-bit model. "float32", the default, matches
            float32 arithmetic on its weights. "native" uses the model's own arithmetic, which is
            faster and noisier.
        chat_template_kwargs: Passed to the chat template, such as `enable_thinking` and `tools`.
        from_pretrained_kwargs: Passed to transformers, such as `dtype=` and `device_map=`.
            `device=` puts the whole model on one device.

    Example:
        >>> hp.wrap("gpt2").tokens("Hello there")
        ['<|endoftext|>', 'Hello', ' there']
    """
    if precision is not None:
        validate_choice("precision", precision, get_args(Precision))
    if chat_template_kwargs is not None:
        validate_template_kwargs(chat_template_kwargs)
    if isinstance(model, str | PathLike):
        model = load_pretrained(str(model), **from_pretrained_kwargs)
    elif from_pretrained_kwargs:
        names = ", ".join(from_pretrained_kwargs)
        raise InputError(
            f"{names}: loading options need a name or a directory, not a loaded model."
        )
    if isinstance(model, Model):
        overrides = tokenizer, bos, layout, chat_template_kwargs
        if all(value is None for value in overrides) and precision in (None, model.precision):
            return model
        tokenizer = model.tokenizer if tokenizer is None else tokenizer
        bos = model.encoder.bos if bos is None else bos
        precision = precision or model.precision
        if chat_template_kwargs is None:
            chat_template_kwargs = model.encoder.chat_template_kwargs
        layout = layout or model.layout
        model = model.module
    if not isinstance(model, nn.Module):
        raise InputError(
            f"A {type(model).__name__} is not a model: give a name, directory or nn.Module."
        )
    wrapper = ModelWrapper(compat.unwrap_compiled_module(model), precision or "float32")
    validate_parallelism(wrapper.base_model)
    find_tokenizer = functools.partial(
        resolve_tokenizer, wrapper, tokenizer, from_pretrained_kwargs
    )
    encoder = Encoder(wrapper, bos, find_tokenizer, dict(chat_template_kwargs or {}))
    return Model(encoder, layout or Layout())


class Model:
    """A module, its tokenizer, and its cached structure. Create one with `wrap`.

    `.module` and `.tokenizer` are the original objects, unmodified.

    Example:
        >>> model = hp.wrap("gpt2")
        >>> model(["Hello there", "Hi"]).logits.shape
        torch.Size([2, 3, 50257])
        >>> model.generate("One, two, three,", max_new_tokens=3)
        ' four, five'
    """

    def __init__(self, encoder: Encoder, layout: Layout) -> None:
        self.encoder = encoder
        self.layout = layout
        self.wrapper = encoder.wrapper
        self.module = encoder.wrapper.module
        self._structures: dict[Hashable, ModelStructure] = {}
        self._fingerprint: Hashable = None

    @property
    def tokenizer(self) -> Any:
        """The tokenizer passed to `wrap`, or else the one saved with the model, or None."""
        return self.encoder.tokenizer

    @property
    def name(self) -> str:
        return self.wrapper.name

    @property
    def precision(self) -> Precision:
        """The `precision` passed to `wrap`: "float32" or "native"."""
        return self.wrapper.precision

    @property
    @restore_state_on_error
    def sizes(self) -> Sizes:
        """`layers`, `heads`, `kv_heads`, `d_model`, `d_head`, `d_mlp` and `vocabulary`.

        A size is None if the model has no such part, or if it differs between layers. For an
        encoder-decoder, the sizes are the encoder's.
        """
        return get_sizes(self.get_structure(verify=False))

    def __repr__(self) -> str:
        return f"<hookpatch.Model of {self.name}>"

    def tokens(self, text: Inputs) -> list[str]:
        """Return the token at each position of one text or chat."""
        examples = self.encoder.encode(text)
        if len(examples) != 1:
            raise InputError(f"tokens() takes one prompt, not {len(examples)}.")
        return self.encoder.get_token_labels(examples.get_token_ids(0) or [])

    @restore_state_on_error
    def __call__(self, inputs: Inputs, **kwargs: Any) -> Any:
        """Return the module's output. A mapping of inputs and `kwargs` are passed on unchanged.

        Prompts of different lengths are padded on the right. In the output, each padded position
        repeats the value at its prompt's last token, so `logits[:, -1]` is valid for every row.
        """
        batch = self._build_batch(inputs)
        mask = batch.get("attention_mask")
        is_ragged = not isinstance(inputs, Mapping) and mask is not None and not mask[:, -1].all()
        if is_ragged:
            self._validate_padding(batch[INPUT_IDS].shape[1])
        if "attention_mask" not in self.wrapper.forward_parameters and not isinstance(
            inputs, Mapping
        ):
            batch.pop("attention_mask", None)
        args, model_kwargs = self.wrapper.build_arguments(batch)
        with set_context_variable(PADDING_MASK, mask):
            if mask is None or not is_ragged:
                return self.module(*args, **model_kwargs | kwargs)
            logits_to_keep = kwargs.pop("logits_to_keep", 0)
            output = self.module(*args, **model_kwargs | kwargs)
        return (
            output
            if self.wrapper.is_encoder_decoder
            else _fill_padded_outputs(output, mask, logits_to_keep)
        )

    def _validate_padding(self, width: int) -> None:
        if self.wrapper.is_rope_rescaled_at(width):
            reason = f"rescales its rotary embedding for a batch of {width} tokens"
        elif (
            "attention_mask" not in self.wrapper.forward_parameters
            and not self.get_structure().is_causal
        ):
            reason = "takes no attention_mask"
        else:
            return
        raise InputError(
            f"{self.name} {reason}, so padding would change its output. "
            "Give it prompts of one length at a time."
        )

    def _build_batch(self, inputs: Any) -> Batch:
        """Return `inputs` as one padded batch. A mapping is already a batch, and is only copied."""
        if isinstance(inputs, Mapping):
            return dict(inputs)
        examples = self.encoder.encode(inputs)
        if isinstance(inputs, Tensor) and examples.get_token_ids(0) is None:
            return dict.fromkeys(examples.items[0], inputs)
        return examples.build_padded_batch(self.wrapper.pad_id)

    @restore_state_on_error
    def generate(self, inputs: Inputs, *, seed: int | None = None, **generate_kwargs: Any) -> Any:
        """Return continuations. The default is greedy decoding of 20 new tokens.

        Text and chats return the new text, and lists of ids return the new ids. A tensor or a
        mapping returns transformers' output. `seed` makes sampling reproducible, and other
        keywords are passed to transformers.
        """
        return generate_continuations(self.encoder, inputs, seed=seed, **generate_kwargs)

    @restore_state_on_error
    def unembed(self, vectors: Tensor | np.ndarray) -> Tensor:
        """Return the logits, `[..., vocabulary]`, of `vectors`, `[..., d]`, as final hidden states.

        The final norm is applied first, so a vector's magnitude has no effect unless it is tiny.
        """
        structure = self.get_structure()
        vectors = convert_to_tensor(vectors)
        if reason := get_lens_unsupported_reason(structure):
            raise SiteError(f"unembed is refused on {self.name}: {reason}.")
        width = structure.get_blocks()[-1].shape[-1]
        if vectors.shape[-1:] != (width,) or not vectors.numel():
            raise InputError(f"unembed takes vectors of {width}, not {tuple(vectors.shape)}.")
        with analysis_mode(self.wrapper):
            logits = unembed_states(structure, vectors.reshape(-1, width))
        return logits.to("cpu", self.wrapper.dtype).reshape(*vectors.shape[:-1], -1)

    @restore_state_on_error
    def check(self, inputs: Inputs | None = None) -> CheckReport:
        """Validate every site kind. Return a report of which are supported, and why others fail."""
        examples = None if inputs is None else self.encoder.encode(inputs)
        return check_model(self.get_structure(examples), examples)

    def resolve_sites(
        self, site: Site | str, structure: ModelStructure, whole: bool = False
    ) -> list[ResolvedSite]:
        """Return the resolved sites that `site` addresses. A glob's are in execution order.

        With `whole`, a path covers every module output that the model uses, not only the first.
        """
        site = parse_site(site, structure.modules)
        if site.kind is not None:
            return structure.resolve_site(site)
        sites = expand_glob(site, structure.modules)
        if is_glob(site) and site.path not in structure.modules:
            executed_sites = list_executed_sites(
                structure, {structure.modules[path_site.path or ""] for path_site in sites}
            )
            sites = [
                replace(site, path=path_site.path, call=path_site.call)
                for path_site in executed_sites
                if site.call in (None, path_site.call or 0)
            ]
            if not sites:
                raise SiteError(f"No module that {site.path!r} matches runs on the input.")
        resolved_sites = (
            resolved_site
            for path_site in sites
            for resolved_site in resolve_path_site(structure, remove_basis(path_site), whole)
        )
        return [apply_basis(resolved_site, site) for resolved_site in resolved_sites]

    def get_prompts(self, examples: Examples, decoder: bool = False) -> list[Prompt]:
        """Return a `Prompt` for each example, against which positions are resolved."""
        lengths = self.get_sequence_lengths(examples, decoder).tolist()
        return [
            self._build_prompt(examples, i, decoder, length) for i, length in enumerate(lengths)
        ]

    def get_sequence_lengths(self, examples: Examples, decoder: bool = False) -> np.ndarray:
        """Return each example's sequence length, in tokens, or else in patches or frames."""
        lengths = np.array(
            [examples.get_token_count(i, decoder) or 0 for i in range(len(examples))]
        )
        for indices in (
            () if lengths.all() else group_indices(map(examples.get_shapes, range(len(examples))))
        ):
            lengths[indices] = (
                lengths[indices[0]]
                or self.get_structure(examples.select_examples(indices[:1])).get_sequence_length()
                or 1
            )
        return lengths

    def _build_prompt(self, examples: Examples, i: int, decoder: bool, length: int) -> Prompt:
        ids = examples.get_token_ids(i, decoder)
        mask = examples.items[i].get("decoder_attention_mask" if decoder else "attention_mask")
        unmasked_indices = None
        if mask is not None and mask.shape == (length,):
            unmasked_indices = mask.nonzero()[:, 0].tolist()
        return Prompt(length, ids, self.encoder, i, len(examples), unmasked_indices)

    def get_structure(
        self, examples: Examples | None = None, *, verify: bool = True
    ) -> ModelStructure:
        """Return the traced model structure that is valid for inputs like `examples`.

        With `verify`, the model is traced again if its outputs have changed since an earlier call.
        """
        self._invalidate_stale_structures()
        if examples is None and self.layout.example is not None:
            examples = self.encoder.encode(self.layout.example, "layout")
        key: Hashable = None
        if examples is not None:
            # The example with the most input keys exercises the most of the model.
            examples = Examples([max(examples.items, key=len)], examples.shared)
            if examples.shared or examples.items[0].keys() - _TEXT_INPUT_KEYS:
                key = examples.get_shapes(0), *examples.shared
        verified = _get_verified_structures(self)
        structure = self._structures.get(key)
        if structure is None or (
            verify and structure not in verified and not structure.is_current()
        ):
            structure = self._structures[key] = self._trace_structure(examples, made_up=key is None)
        if verify:
            verified.add(structure)
        return structure

    def _trace_structure(self, examples: Examples | None, made_up: bool) -> ModelStructure:
        candidates = [build_default_example(self.wrapper) if made_up else None]
        candidates.append(examples.build_batch([0]) if examples else None)
        last_error = None
        for example in filter(None, candidates):
            try:
                return ModelStructure(self.wrapper, self.layout, example)
            except HookpatchError, torch.OutOfMemoryError:
                raise
            except Exception as error:
                last_error = error
        if examples is None:
            raise UntraceableError(
                f"No input is known on which to trace this {self.name}. Address it by module path, "
                "or give one: hp.wrap(model, layout=hp.Layout(example=...))."
            ) from last_error
        raise UntraceableError(
            f"The model fails on two copies of an example, of shape {dict(examples.get_shapes(0))} "
            f"(the first axis of an input counts examples). "
            f"{type(last_error).__name__}: {last_error}"
        ) from last_error

    def _invalidate_stale_structures(self) -> None:
        """Clear cached structures if the modules, attention backend, dtype or device changed."""
        wrapper = self.wrapper
        implementation = wrapper.get_config_value(compat.ATTENTION_IMPLEMENTATION)
        modules = tuple(self.module.modules())
        fingerprint = modules, implementation, wrapper.weight_dtype, wrapper.device
        if fingerprint != self._fingerprint:
            self._structures.clear()
            self._fingerprint = fingerprint


@cache_per_call
def _get_verified_structures(model: Model) -> set[ModelStructure]:
    """Return the structures of `model` that have been verified during the current call."""
    return set()


type ModelLike = str | PathLike | nn.Module | Model
"""A hub name, a directory, a loaded module, or a `Model`."""


def _fill_padded_outputs(output: Any, mask: Tensor, logits_to_keep: int | Tensor) -> Any:
    """Return `output` of a right-padded batch, with each row's last real value in its padding."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    source_positions = (positions * mask.bool()).amax(1, keepdim=True).minimum(positions)

    def gather_positions(tensor: Tensor, indices: Tensor = source_positions) -> Tensor:
        if tensor.ndim != 3 or tensor.shape[:2] != mask.shape:
            return tensor
        return tensor.take_along_dim(indices[..., None].to(tensor.device), dim=1)

    if isinstance(logits_to_keep, int) and not logits_to_keep:
        return map_tensors(gather_positions, output)
    if isinstance(logits_to_keep, int):  # Count from the end of each unpadded prompt.
        kept_positions = (source_positions[:, -1:] - positions[:logits_to_keep].flip(0)).clamp(
            min=0
        )
    else:
        kept_positions = source_positions[:, logits_to_keep]
    logits = get_logits(output)
    return map_tensors(
        lambda t: gather_positions(t, kept_positions if t is logits else source_positions), output
    )
