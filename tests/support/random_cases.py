"""Seeded random experiments, with expected values computed by raw PyTorch hooks.

A case is a model, variable-length pairs, a metric and run options. Its reference implementation
runs one prompt at a time.
"""

import functools
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

import hookpatch as hp

from references.hooks import Reference
from support import special
from support.cases import sum_weighted_logits
from support.zoo import build_tiny_model

_CAUSAL = ["gpt2", "llama", "mistral", "gpt_neox", "gemma2", "olmo2", "mixtral", "gemma4_text"]
_HYBRID = ["lfm2", "jamba"]
_WITH_IMAGES = ["llava", "gemma3", "qwen2_vl"]
MODELS = {
    **{family: functools.partial(build_tiny_model, family) for family in (*_CAUSAL, *_HYBRID)},
    "llava": special.build_llava,
    "gemma3": special.build_gemma3,
    "qwen2_vl": special.build_qwen2_vl,
    "masked_lm": special.build_masked_lm,
    "classifier": special.build_classifier,
    "rescaling_phi3": special.build_longrope_phi3,
    "llama4": functools.partial(build_tiny_model, "llama4_text", floor_scale=4),
    "flash": functools.partial(special.build_mock_flash_model, "mistral"),
}


@functools.cache
def _get_model_and_sites(name, dtype):
    model = hp.wrap(MODELS[name]().to(dtype), special.build_word_tokenizer())
    return model, model.check().sites


def align_positions(ids, other):
    """Map positions of `ids` to those of `other`, aligning the common prefix and then the ends."""
    min_length, prefix_length = min(len(ids), len(other)), 0
    while prefix_length < min_length - 1 and ids[prefix_length] == other[prefix_length]:
        prefix_length += 1
    suffix_alignment = {
        len(ids) - n: len(other) - n for n in range(1, min_length - prefix_length + 1)
    }
    return {i: i for i in range(prefix_length)} | suffix_alignment


def get_input_ids(example):
    return example["input_ids"][0].tolist()


class Case:
    def __init__(self, seed, dtype=torch.float32):
        self.random, self.name = np.random.default_rng(seed), list(MODELS)[seed % len(MODELS)]
        self.model, self.layers = _get_model_and_sites(self.name, dtype)
        self.reference = Reference(self.model.module)
        self.generates = self.name not in ("masked_lm", "classifier")
        self.has_images = self.name in _WITH_IMAGES
        self.inserts = self.pick([False, False, True])
        pairs = [self._sample_pair() for _ in range(self.pick([2, 3, 5, 7]))]
        self.clean, self.corrupted = map(list, zip(*pairs, strict=True))
        self._choose_metric()
        self.options = {"batch_size": self.pick([None, 2, 5, 16])}
        self.options["rung"] = self.pick([None, "tokens", "tokens", "layers", "stacked"])
        self.arguments = self.model, self.clean, self.corrupted, self.metric
        self.paired_options = self.options | {"align": "ends"}

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _sample_token_ids(self, count):
        return self.random.integers(4, special.IMAGE, count).tolist()

    def _sample_pair(self):
        clean = self._sample_token_ids(self.pick([4, 5, 7, 7, 11]))
        edit_index = self.random.integers(len(clean) - 1)
        removed, added = self.pick([(0, 1), (1, 2), (2, 1), (1, 1)]) if self.inserts else (1, 1)
        corrupted = [
            *clean[:edit_index],
            *self._sample_token_ids(added),
            *clean[edit_index + removed :],
        ]
        if self.has_images:
            seed = int(self.random.integers(1000))
            seeds = seed, seed + self.pick([0, 1])
            ids_and_seeds = zip((clean, corrupted), seeds, strict=True)
            return [
                special.make_image_inputs(self.model.module, ids, seed)
                for ids, seed in ids_and_seeds
            ]
        ending = {"masked_lm": [special.MASK, 2], "classifier": self.pick([[], [special.PAD]])}
        rows = (torch.tensor([ids + ending.get(self.name, [])]) for ids in (clean, corrupted))
        pair = [{"input_ids": row} for row in rows]
        for example in pair if self.name == "masked_lm" else ():
            example["token_type_ids"] = (example["input_ids"] % 2 == 0).long()
        return pair

    def _choose_metric(self):
        self.measure = self.pick(["weighted", "logit_diff", "kl", *["long"] * 2 * self.generates])
        lengths = [self.pick([1, 2, 3]) if self.measure == "long" else 1 for _ in self.clean]
        self.answers = [self._sample_token_ids(n) if self.generates else [5] for n in lengths]
        answer_texts = ["".join(f" t{token}" for token in answer) for answer in self.answers]
        self.metric = {
            "weighted": sum_weighted_logits,
            "logit_diff": hp.logit_diff([answer[0] for answer in self.answers], 1),
            "kl": hp.kl_divergence(),
            "long": hp.logprob(answer_texts),
        }[self.measure]

    def append_answer(self, i, example):
        """Return `example` followed by all but the last token of its answer (teacher forcing)."""
        answer_ids = torch.tensor([self.answers[i][:-1]], dtype=torch.long)
        suffixes = {
            "input_ids": answer_ids,
            "token_type_ids": 0 * answer_ids,
            "mm_token_type_ids": 0 * answer_ids,
        }
        return {
            k: torch.cat([v, suffixes[k]], 1) if k in suffixes else v for k, v in example.items()
        }

    def read_activations(self, i, example, kind, layer):
        with self._apply_edits(self.get_persistent_edits(i, example)):
            return self.reference.read_activations(self.append_answer(i, example), kind, layer)[0]

    def get_persistent_edits(self, i, example):
        """Return the persistent edits that apply to every forward pass of example `i`."""
        return []

    @contextmanager
    def _apply_edits(self, edits):
        with ExitStack() as stack:
            for edit in edits:
                stack.enter_context(self.reference.hook_site(*edit))
            yield

    def compute_metric(self, i, example, edits=(), gradients=False):
        """Return the metric of example `i` under edits, each (kind, layer, function)."""
        with self._apply_edits([*self.get_persistent_edits(i, example), *edits]):
            logits = self.reference.compute_logits(self.append_answer(i, example), gradients)
        return self.score_logits(i, logits)

    def score_logits(self, i, logits):
        answer = self.answers[i]
        if self.measure == "long":
            return logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()
        logits = self.get_readout_logits(logits)
        if self.measure == "kl":
            with self._apply_edits(self.get_persistent_edits(i, self.clean[i])):
                clean = self.get_readout_logits(self.reference.compute_logits(self.clean[i]))
            clean = clean.double().log_softmax(-1)
            return (clean.exp() * (clean - logits.double().log_softmax(-1))).sum()
        return (
            sum_weighted_logits(logits)
            if self.measure == "weighted"
            else logits[answer[0]] - logits[1]
        )

    def get_readout_logits(self, logits):
        return logits if logits.ndim == 1 else logits[-2 if self.name == "masked_lm" else -1]

    def sample_member(self, kinds=("resid_pre", "resid_post", "head", "head")):
        """Return a random (kind, layer, head, positions)."""
        kind = self.pick(kinds)
        head = self.pick([None, 0, 3]) if kind == "head" else None
        return kind, self.pick(self.layers[kind]), head, self.pick([None, [-1], [1, -2], [3]])

    def sample_cells(self, **options):
        return [
            [self.sample_member(**options) for _ in range(self.pick([1, 1, 2]))] for _ in range(6)
        ]

    def get_target_and_source(self, i, direction):
        """Return the target example, which is patched, and the source example."""
        return (self.clean[i], self.corrupted[i])[:: 1 if direction == "noise" else -1]

    def make_patch_edit(self, i, member, direction, share=1):
        """Return the edit that patches `member` from the source run, by the fraction `share`."""
        kind, layer, head, positions = member
        target, source = self.get_target_and_source(i, direction)
        source_values, alignment = (
            self.read_activations(i, source, kind, layer),
            align_positions(*map(get_input_ids, (target, source))),
        )
        selected = self.resolve_positions(i, positions)
        target_values = self.read_activations(i, target, kind, layer)
        position_map = {
            target_index: source_index
            for target_index, source_index in alignment.items()
            if (target_index if direction == "noise" else source_index) in selected
        }

        def edit(x):
            x = x.clone()
            for target_index, source_index in position_map.items():
                unit = ... if head is None else head
                change = share * (source_values[source_index] - target_values[target_index])[unit]
                x[target_index, unit] = (
                    x[target_index, unit] + change
                    if torch.is_tensor(share)
                    else source_values[source_index, unit]
                )
            return x

        return kind, layer, edit

    def resolve_positions(self, i, positions):
        """Return `positions` as non-negative indices into the clean prompt."""
        all_positions = range(len(get_input_ids(self.clean[i])))
        return list(all_positions) if positions is None else [all_positions[p] for p in positions]


def make_site(member):
    kind, layer, head, positions = member
    return hp.Site(kind, layer, head=head, pos=positions)


def make_site_cells(cells):
    return [tuple(map(make_site, cell)) for cell in cells]
