"""Builds the settings for transformers' `generate`, and tracks where each generated row stops."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
lazy import transformers
lazy from transformers import GenerationConfig

from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.errors import InputError

_IRREGULAR_STEP_SETTINGS = (
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("prefill_chunk_size", "token_healing"),
)
"""Settings that split the prompt across passes, or feed tokens that are later discarded."""

_DEFAULT_NEW_TOKENS = 20
_INHERITED_SETTINGS = {
    # Special token ids and the KV cache configuration.
    *("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("use_cache", "cache_implementation", "cache_config"),
    # These take effect only if the user enables sampling or beam search.
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("length_penalty", "early_stopping"),
}
_NON_NULLABLE_DEFAULTS = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0},
    **{"num_beam_groups": 1, "return_dict_in_generate": False},
}


def build_decoding_settings(wrapper: ModelWrapper, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `generate` keyword arguments for greedy decoding, updated with `overrides`.

    Settings in the checkpoint's generation config are reset, except for `_INHERITED_SETTINGS`.
    """
    overrides = dict(overrides)
    if config := overrides.pop("generation_config", None):
        overrides = get_config_settings(config) | overrides
    checkpoint_config = wrapper.base_model.generation_config
    known_settings = vars(GenerationConfig())
    reset_names = [
        name
        for name in get_config_settings(checkpoint_config)
        if name in known_settings and name not in _INHERITED_SETTINGS
    ]
    settings = {
        name: _NON_NULLABLE_DEFAULTS.get(name) for name in reset_names if name != "max_length"
    }
    settings |= {"pad_token_id": wrapper.pad_id, "eos_token_id": checkpoint_config.eos_token_id}
    if "max_length" not in overrides:
        settings["max_new_tokens"] = _DEFAULT_NEW_TOKENS
    return settings | overrides


def find_irregular_setting(settings: Mapping[str, Any]) -> str | None:
    """Return the name of a setting that breaks the rule of one pass per new token, if any."""
    is_guided = settings.get("guidance_scale") not in (None, 1)
    names = [
        *filter(settings.get, _IRREGULAR_STEP_SETTINGS),
        *(["guidance_scale"] if is_guided else []),
    ]
    return next(iter(names), None)


def get_config_settings(config: Any) -> dict[str, Any]:
    """Return the settings of a generation `config` that are not None, or {} if it is None."""
    return {
        name: value
        for name, value in getattr(config, "__dict__", {}).items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }


class StopTracker:
    """Records where each row of one `generate` call stops, so later tokens can be discarded.

    transformers pads a finished row, or keeps generating for it if the model has no EOS token.
    """

    def __init__(self, settings: Mapping[str, Any], tokenizer: Any) -> None:
        self._settings = dict(settings)
        self._tokenizer = settings.get("tokenizer") or tokenizer
        eos_ids = settings["eos_token_id"]
        self.stop_token_ids: list[int] = (
            [] if eos_ids is None else torch.as_tensor(eos_ids, device="cpu").flatten().tolist()
        )
        """The token ids that end a row."""
        self._end_indices: dict[int, int] = {}
        self._criteria: list[Any] = []

    @property
    def settings(self) -> dict[str, Any]:
        """The `generate` keyword arguments that let this tracker observe every step."""
        settings = self._settings | {"tokenizer": self._tokenizer}
        if self.stop_token_ids:  # Pad a beam that finishes early with a stop token.
            settings["pad_token_id"] = self.stop_token_ids[0]
        self._criteria = list(settings.get("stopping_criteria") or ())
        if stop_strings := settings.get("stop_strings"):
            if self._tokenizer is None:
                raise InputError("stop_strings needs a tokenizer: hp.wrap(model, tokenizer).")
            self._criteria.append(transformers.StopStringCriteria(self._tokenizer, stop_strings))
        if not self._criteria or (settings.get("num_beams") or 1) > 1:  # Beams are reordered.
            return settings
        tracking_criteria = transformers.StoppingCriteriaList([self._apply_stopping_criteria])
        return settings | {"stop_strings": None, "stopping_criteria": tracking_criteria}

    def _apply_stopping_criteria(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        is_done = ids.new_zeros(len(ids), dtype=torch.bool)
        for criterion in self._criteria:
            is_done |= criterion(ids, scores, **kwargs)
        for row in is_done.nonzero()[:, 0].tolist():
            self._end_indices.setdefault(row, ids.shape[1])
        return is_done

    def get_new_tokens(self, sequences: Tensor, prompt_width: int) -> list[list[int]]:
        """Return each row's new token ids, up to and including the one that stopped the row."""
        rows = [
            ids[prompt_width : self._end_indices.get(i)] for i, ids in enumerate(sequences.tolist())
        ]
        return [ids[: self._get_length_through_stop_token(ids)] for ids in rows]

    def _get_length_through_stop_token(self, ids: list[int]) -> int:
        return next(
            (i + 1 for i, token in enumerate(ids) if token in self.stop_token_ids), len(ids)
        )
