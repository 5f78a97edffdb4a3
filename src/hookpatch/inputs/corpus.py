"""`Corpus`: the tokens of many texts in one flat array, with lookup of each token's context."""

import numpy as np

from hookpatch.errors import InputError
from hookpatch.hooks.sites import Position
from hookpatch.inputs.positions import Prompt

_MAX_TOKENS_PER_CHARACTER = 8


class Corpus:
    """The concatenated token ids of `prompts`, addressed by flat index.

    `is_selected` marks the tokens at `pos`, or all except a leading BOS if `pos` is None.
    """

    def __init__(self, prompts: list[Prompt], pos: Position | None) -> None:
        if prompts[0].ids is None:
            raise InputError("These inputs have no tokens. Give text or token ids.")
        self.encoder = prompts[0].encoder
        self.starts = np.cumsum([0, *(prompt.length for prompt in prompts)])
        self.ids = np.full(self.starts[-1], -1, np.int32)
        self.is_selected = np.zeros(len(self.ids), bool)
        bos_id = getattr(self.encoder.tokenizer, "bos_token_id", None)
        for start, prompt in zip(self.starts, prompts, strict=False):
            self.ids[start : start + prompt.length] = ids = prompt.get_masked_ids()
            unmasked = np.flatnonzero(ids >= 0)
            default_positions = (
                unmasked[1:] if ids[unmasked[0]] == bos_id and len(unmasked) > 1 else unmasked
            )
            self.is_selected[
                start
                + (default_positions if pos is None else np.array(prompt.resolve_position(pos)))
            ] = True
        self.selected_counts = np.add.reduceat(self.is_selected, self.starts[:-1], dtype=int)

    def get_selected_tokens(
        self, examples: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each selected token's row in `examples`, its position and its flat index."""
        selected_positions = [
            np.flatnonzero(self.is_selected[self.starts[i] : self.starts[i + 1]]) for i in examples
        ]
        rows = np.repeat(range(len(selected_positions)), self.selected_counts[examples])
        positions = np.concatenate(selected_positions)
        return rows, positions, self.starts[examples][rows] + positions

    def locate_tokens(self, flat_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the example index and the position of the tokens at `flat_indices`."""
        example = np.searchsorted(self.starts, flat_indices, side="right") - 1
        return example, flat_indices - self.starts[example]

    def get_context_texts(self, flat_indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the text at `offsets` from each of `flat_indices`, or "" outside its example.

        A character that spans several tokens appears once: at offset 0 if that is one of its
        tokens, or else at its first token.
        """
        texts, span_starts = self._decode_tokens()
        example = self.locate_tokens(flat_indices)[0][..., None]
        context_indices = flat_indices[..., None] + offsets
        is_visible = (self.starts[example] <= context_indices) & (
            context_indices < self.starts[example + 1]
        )
        context_starts = span_starts.take(context_indices, mode="clip")
        is_visible &= np.where(
            context_starts == span_starts[flat_indices, None],
            offsets == 0,
            context_starts == context_indices,
        )
        return np.append(texts, "")[np.where(is_visible, context_indices, -1)]

    def _decode_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's text, widened to complete characters, and that text's start index."""
        texts = self.encoder.get_label_array(self.ids)
        span_starts = np.arange(len(self.ids))
        if self.encoder.tokenizer is None:
            return np.where(self.ids < 0, "", " " + texts), span_starts
        unique_ids = np.unique(self.ids[self.ids >= 0]).tolist()
        partial_ids = [token for token in unique_ids if not self._has_complete_characters([token])]
        for start in np.flatnonzero(np.isin(self.ids, partial_ids)).tolist():
            if span_starts[start] == start:
                end = self._find_character_end(start)
                texts[start:end] = self.encoder.decode_continuation(self.ids[start:end].tolist())
                span_starts[start:end] = start
        return texts, span_starts

    def _find_character_end(self, start: int) -> int:
        max_end = min(
            start + _MAX_TOKENS_PER_CHARACTER, self.starts[self.starts.searchsorted(start, "right")]
        )
        ends = range(start + 2, max_end + 1)
        return next(
            (end for end in ends if self._has_complete_characters(self.ids[start:end].tolist())),
            start + 1,
        )

    def _has_complete_characters(self, ids: list[int]) -> bool:
        return min(ids) >= 0 and "\ufffd" not in self.encoder.decode_continuation(ids)
