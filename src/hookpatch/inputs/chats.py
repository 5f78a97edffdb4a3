"""Chat template rendering, validated so that no part of a message is lost or altered.

Templates differ in the content format that they accept, and many trim or extend a final assistant
message. Each chat is therefore first rendered with markers in place of its texts, which shows
whether every text is preserved and where a prefill begins.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from hookpatch.errors import InputError, format_suggestions
from hookpatch.utils import compat
from hookpatch.utils.containers import to_builtin

type Message = dict[str, Any]
type Chat = Sequence[Mapping[str, Any]]
ContentForm = Literal["as given", "string", "blocks"]

# `repr` escapes private-use characters, so the marker is lost if a template prints a block list.
_MARKER = "\ue000{}\ue001"
_PREFILL_MARKER = _MARKER.format("prefill")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Templates may move or consume tags such as <think> and switches such as /no_think.
_MARKUP = re.compile(r"<[^<>\s]+>|(?<!\S)/\w+")
_REASONING_START = r"<[^<>/\s]*think[^<>\s]*>|<\|channel>thought"
_REASONING_END = r"</[^<>\s]*think[^<>\s]*>|<channel\|>"
_EMPTY_REASONING = re.compile(rf"(?:(?:{_REASONING_START})\s*)?(?P<end>(?:{_REASONING_END})\s*)?\Z")
"""Matches the tags of an empty reasoning block, open or closed, at the end of a text."""
_RESERVED_KWARGS = ("tokenize", "add_generation_prompt", "continue_final_message", "messages")


def is_chat(value: Any) -> bool:
    """Whether `value` is a list, a tuple, an array or a Series of messages."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "object"
    return is_sequence and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def to_messages(chat: Chat) -> list[Message]:
    """Return a chat as plain lists and dicts, without the null fields that Parquet fills in."""
    return [_to_builtin_without_nulls(message) for message in chat]


def _to_builtin_without_nulls(value: Any) -> Any:
    value = to_builtin(value)
    if isinstance(value, Mapping):
        fields = {key: item for key, item in value.items() if item is not None}
        # A null in a tool call's arguments is meaningful, so it is kept.
        return {
            key: item if key == "arguments" else _to_builtin_without_nulls(item)
            for key, item in fields.items()
        }
    return list(map(_to_builtin_without_nulls, value)) if isinstance(value, list | tuple) else value


def get_prefill(chat: Chat) -> str | None:
    """Return the text of a final assistant message that the model is to continue, if any."""
    [message] = to_messages(list(chat)[-1:])
    if message.get("role") != "assistant" or message.get("tool_calls"):
        return None
    if _get_non_text_blocks(message):
        raise InputError("ends with a prefill that has blocks other than text. Write it as text.")
    return "".join(_get_texts(message))


def _get_texts(message: Message) -> list[str]:
    content = message.get("content", "")
    blocks = content if isinstance(content, list) else [content]
    texts = [
        block.get("text", None if block.get("type") == "text" else "")
        if isinstance(block, dict)
        else block
        for block in blocks
    ]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"has the content {content!r}, which is neither text nor text blocks.")
    return list(map(str, texts))


def _get_non_text_blocks(message: Message) -> list[dict[str, Any]]:
    """Return the non-text content blocks of `message`, such as images and reasoning."""
    content = message.get("content")
    blocks = content if isinstance(content, list) else []
    return [block for block in blocks if isinstance(block, dict) and "text" not in block]


def _validate_fields(message: Message, index: int) -> None:
    known_fields = {"role", "name", "tool_calls", "tool_call_id", *_REASONING_FIELDS}
    if not isinstance(message.get("role"), str):
        raise InputError(f"has no role in its message {index}.")
    if "content" not in message and (unknown := sorted(message.keys() - known_fields)):
        raise InputError(f"has {unknown} in its message {index}, where a template reads 'content'.")


@dataclass(frozen=True)
class ChatRenderer:
    """Renders chats with a tokenizer's template. Callers prefix its errors with the chat's name."""

    tokenizer: Any
    template_kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        template = self.template_kwargs.get("chat_template") or self.tokenizer.chat_template
        if not template:
            raise InputError("is a chat, and this tokenizer has no chat template; give plain text.")
        for name in self.template_kwargs.keys() - {"chat_template"}:
            sources = template.values() if isinstance(template, dict) else [template]
            variables = set().union(*map(compat.find_template_variables, sources))
            if name not in variables:
                raise InputError(
                    f"is a chat whose template never reads {name!r} of chat_template_kwargs."
                    + format_suggestions(name, variables)
                )

    def render_chat(self, chat: Chat) -> str:
        messages = to_messages(chat)
        for index, message in enumerate(messages):
            _validate_fields(message, index)
        if (prefill := get_prefill(chat)) is None:
            text = self._render_messages(messages, messages[-1]["role"] != "assistant")
        else:
            messages[-1]["content"] = _PREFILL_MARKER
            text = self._render_until_prefill(messages, prefill)
        _validate_texts(messages, text)
        return text + (prefill or "")

    def _render_until_prefill(self, messages: list[Message], prefill: str) -> str:
        """Return the text that precedes `prefill`: the generation prompt, with two adjustments.

        A header that the template adds only to a completed reply, such as a channel, is appended.
        A reasoning block from the template is removed if it would enclose `prefill` or duplicate
        a block in `prefill`.
        """
        has_reasoning = any(messages[-1].get(field) for field in _REASONING_FIELDS)
        if has_reasoning or len(messages) == 1:
            return self._render_messages(messages, False).partition(_PREFILL_MARKER)[0]
        prompt = self._render_messages(messages[:-1], True)
        tags = _EMPTY_REASONING.search(prompt)
        assert tags is not None
        has_own_block = re.match(_REASONING_START, prefill.lstrip())
        if tags[0] and (has_own_block or not tags["end"]):
            return prompt[: tags.start()]
        header = self._find_reply_header(messages, prompt)
        first_tag = re.split(r"(?<=[>\s])", header)[0]
        return prompt if prefill.startswith(first_tag) else prompt + header

    def _find_reply_header(self, messages: list[Message], prompt: str) -> str:
        """Return the template's text between `prompt` and a reply, or "" if only reasoning tags."""
        try:
            text = self._render_messages(messages, False).partition(_PREFILL_MARKER)[0]
        except InputError:  # Some templates drop the system message from a finished chat.
            return ""
        header = text.removeprefix(prompt) if text.startswith(prompt) else ""
        return "" if header.strip() and _EMPTY_REASONING.match(header.lstrip()) else header

    def _render_messages(self, messages: list[Message], with_generation_prompt: bool) -> str:
        """Apply the template, using the first `ContentForm` for which it preserves every text."""
        marked = [_mark_texts(message, index) for index, message in enumerate(messages)]
        markers = [(i, text) for i, message in enumerate(marked) for text in _get_texts(message)]
        failures = []
        for form in get_args(ContentForm):
            try:
                text = self._apply_template(marked, form, with_generation_prompt)
            except InputError as error:
                failures.append(error)
                continue
            if not (lost := [index for index, marker in markers if marker not in text]):
                return self._apply_template(messages, form, with_generation_prompt)
            failures.append(_build_dropped_content_error(lost[0], messages, "the content"))
        raise failures[0]

    def _apply_template(
        self, messages: list[Message], form: ContentForm, with_generation_prompt: bool
    ) -> str:
        converted = [_convert_content(message, form) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                converted,
                tokenize=False,
                add_generation_prompt=with_generation_prompt,
                **self.template_kwargs,
            )
        except Exception as error:  # A template is arbitrary code, and may raise any exception.
            raise InputError(
                f"is rejected by the chat template. {type(error).__name__}: {error}"
            ) from error


def validate_template_kwargs(template_kwargs: Any) -> None:
    if not isinstance(template_kwargs, Mapping):
        raise InputError(f"chat_template_kwargs={template_kwargs!r} must be a mapping.")
    for name in template_kwargs.keys() & _RESERVED_KWARGS:
        raise InputError(
            f"chat_template_kwargs may not set {name!r}. A chat that ends with an assistant "
            "message is continued, and any other gets the prompt for a reply."
        )


def _mark_texts(message: Message, index: int) -> Message:
    """Return a message with a distinct marker in place of each of its nonempty texts."""

    def mark_block(block: Any, block_index: int) -> Any:
        marker = _MARKER.format(f"{index}.{block_index}")
        if isinstance(block, dict):
            return block | {"text": marker} if block.get("text") else block
        return block and marker

    content = message.get("content", "")
    if isinstance(content, list):
        return message | {"content": [mark_block(block, i) for i, block in enumerate(content)]}
    return message | {"content": mark_block(content, 0)}


def _convert_content(message: Message, form: ContentForm) -> Message:
    """Return a message with its content as one text block or as a string, if it is all text."""
    if form == "as given" or _get_non_text_blocks(message):
        return {"content": ""} | message
    text = "".join(_get_texts(message))
    return message | {"content": [{"type": "text", "text": text}] if form == "blocks" else text}


def _validate_texts(messages: list[Message], rendered: str) -> None:
    """Raise `InputError` if `rendered` lacks part of a message, such as reasoning or tool calls."""
    counts = Counter[str]()
    for index, message in enumerate(messages):
        for part in _get_required_parts(message):
            counts[part] += 1
            as_json = json.dumps(part, ensure_ascii=False)[1:-1]
            if sum(map(rendered.count, {part, as_json})) < counts[part]:
                raise _build_dropped_content_error(index, messages, repr(part[:60]))


def _get_required_parts(message: Message) -> Iterator[str]:
    containers = [message, *_get_non_text_blocks(message)]
    reasoning = [
        str(container.get(field, "")) for container in containers for field in _REASONING_FIELDS
    ]
    texts = *_get_texts(message), *reasoning
    parts = dict.fromkeys(part.strip() for text in texts for part in _MARKUP.split(text))
    yield from (part for part in parts if part and part != _PREFILL_MARKER)
    for call in message.get("tool_calls", ()):
        if isinstance(call, dict):
            yield str(call.get("function", call).get("name", ""))


def _build_dropped_content_error(
    index: int, messages: list[Message], description: str
) -> InputError:
    return InputError(
        f"loses {description} of its message {index} ({messages[index]['role']}) in the chat "
        "template. Remove that from the chat, or give the whole prompt as text."
    )
