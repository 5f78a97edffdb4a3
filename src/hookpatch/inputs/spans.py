"""Locating the tokens that correspond to a substring of a prompt.

Only the prompt's token ids are available, and generated ids have no character offsets. The
substring is therefore searched for in the decoded prompt, and mapped to tokens by decoding
prefixes of the ids.
"""

import bisect
import functools
import re

from hookpatch.inputs.encoder import Encoder

_FIRST_UNSPACED_CHARACTER = (
    "\u0e00"  # Scripts from Thai onward are treated as having no spaces between words.
)
_MAX_CHARACTER_BYTES = 4  # In UTF-8 bytes, and therefore also in tokens.


class DecodedPrompt:
    """The decoded text of `ids`, with a mapping from character ranges to token ranges."""

    def __init__(self, encoder: Encoder, ids: list[int]) -> None:
        self.encoder = encoder
        self.ids = ids
        self.text = encoder.decode(ids)
        self._decode_prefix = functools.cache(lambda token_count: encoder.decode(ids[:token_count]))

    def find_occurrences(self, text: str) -> list[range]:
        """Return the token range of each occurrence of `text`."""
        # The round-tripped form handles tokenizers that normalize case or whitespace.
        for form in (text, self.encoder.decode(self.encoder.tokenize_text(text)).strip()):
            matches = list(re.finditer(re.escape(form), self.text)) if form else []
            # Whole words take priority. Part of a word matches only on token boundaries.
            whole_words = [match for match in matches if self._is_whole_word(match)]
            spans = [
                self._find_overlapping_tokens(*match.span()) for match in whole_words or matches
            ]
            spans = [span for span in spans if whole_words or self._is_exact_match(span, form)]
            if token_ranges := [
                span for span in spans if not self._is_inside_special_token(span, form)
            ]:
                return token_ranges
        return []

    def _is_whole_word(self, match: re.Match) -> bool:
        edges = (self.text[max(i - 1, 0) : i + 1] for i in match.span())
        return not any(
            len(edge) == 2 and edge.isalnum() and max(edge) < _FIRST_UNSPACED_CHARACTER
            for edge in edges
        )

    def _is_exact_match(self, tokens: range, text: str) -> bool:
        decoded = self.text[
            self._count_complete_characters(tokens.start) : self._count_complete_characters(
                tokens.stop
            )
        ]
        return decoded.strip() == text.strip()

    def _is_inside_special_token(self, tokens: range, text: str) -> bool:
        special_ids = self.encoder.tokenizer.all_special_ids
        ids = self.ids
        return any(
            ids[i] in special_ids and self.encoder.decode([ids[i]]) not in text for i in tokens
        )

    def _count_complete_characters(self, token_count: int) -> int:
        """Return the number of complete characters in the first `token_count` tokens.

        A prefix that ends inside a character may decode incorrectly well before its end, so the
        next few shorter prefixes are also tried.
        """
        counts = range(max(0, token_count + 1 - _MAX_CHARACTER_BYTES), token_count + 1)
        return max(
            _get_common_prefix_length(self._decode_prefix(count), self.text) for count in counts
        )

    def _find_overlapping_tokens(self, start: int, end: int) -> range:
        """Return the range of tokens that overlap the characters from `start` to `end`."""
        counts = range(len(self.ids) + 1)
        first, stop = (
            bisect.bisect_left(counts, offset, key=self._count_complete_characters)
            for offset in (start, end)
        )
        is_on_boundary = self._decode_prefix(first) == self.text[:start]
        return range(first if is_on_boundary else first - 1, stop)


def _get_common_prefix_length(prefix: str, text: str) -> int:
    """Return the length of the longest common prefix of `prefix` and `text`."""
    lengths = range(1, len(prefix) + 1)
    return bisect.bisect_left(lengths, True, key=lambda n: not text.startswith(prefix[:n]))
