"""Chat rendering with templates that mimic those of released models."""

import numpy as np
import pandas as pd
import pytest

import hookpatch as hp

from support.chat_templates import QUESTION, build_chat_model

RENDERED_QUESTION = "<user>\nName a river.<end>\n"
PLAIN = "{{ m.content }}"
TRIMMING_BODY = "{{ m.content | trim }}"
STRINGS_ONLY = "{% if m.content is string %}{{ m.content }}{% endif %}"
BLOCKS_ONLY = "{% for part in m.content %}{{ part.text }}{% endfor %}"
CONCATENATING_BODY = "{{ '' + m.content }}"
# The reasoning of earlier turns is removed, and the last turn always gets a reasoning block.
REASONING_BODY = (
    "{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{{ m.reasoning_content or (parts[0].replace('<think>', '') | trim if parts[1:] else '') }}"
    "\n</think>\n\n{% endif %}{{ parts[-1].lstrip() }}"
)
EMPTY_REASONING = "<think>\n\n</think>\n\n"
ALWAYS_REASONING_BODY = "{% if m.role == 'assistant' %}" + EMPTY_REASONING + "{% endif %}" + PLAIN
THINKING_TOGGLE = "{% if enable_thinking is false %}" + EMPTY_REASONING + "{% endif %}"
TOOL_CALL_BODY = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"
TOOL_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "find_river"}}]}


def render_prompt(model, chat):
    return "".join(model.tokens(chat))


def build_reply(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize("reply_suffix", ["", "<think>\n"])
@pytest.mark.parametrize(
    "body", [TRIMMING_BODY, BLOCKS_ONLY, REASONING_BODY, ALWAYS_REASONING_BODY]
)
@pytest.mark.parametrize(
    "prefill", ["", "Answer:\n", "  The", "<think>\nHm", "<think>\nHm\n</think>\n\n", "a<end>"]
)
def test_prefill_is_rendered_verbatim(body, reply_suffix, prefill):
    actual = render_prompt(build_chat_model(body, reply_suffix), [QUESTION, build_reply(prefill)])
    assert actual == f"{RENDERED_QUESTION}<assistant>\n{prefill}"


def test_assistant_message_header_is_kept_before_prefill():
    model = build_chat_model("{% if m.role == 'assistant' %}<final>{% endif %}" + PLAIN)
    actual = render_prompt(model, [QUESTION, build_reply("The")])
    assert actual == f"{RENDERED_QUESTION}<assistant>\n<final>The"


def test_template_kwargs_are_applied_and_survive_rewrapping():
    model = build_chat_model(
        REASONING_BODY, THINKING_TOGGLE, chat_template_kwargs={"enable_thinking": False}
    )
    model, header = hp.wrap(model, bos=False), f"{RENDERED_QUESTION}<assistant>\n"
    assert render_prompt(model, [QUESTION]) == header + EMPTY_REASONING
    assert render_prompt(model, [QUESTION, build_reply("The")]) == f"{header}{EMPTY_REASONING}The"
    assert render_prompt(model, [QUESTION, build_reply("<think>\nHm")]) == f"{header}<think>\nHm"


def test_prefill_follows_generation_prompt():
    # Only the generation prompt has Gemma 4's thought block, or Mistral's system message.
    body = "{% if m.role != 'system' or add_generation_prompt %}" + PLAIN + "{% endif %}"
    model = build_chat_model(body, "<|channel>thought\n<channel|>")
    chat = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert render_prompt(model, [*chat, build_reply("The")]) == render_prompt(model, chat) + "The"


def test_reasoning_content_precedes_prefill():
    chat = [QUESTION, build_reply("The") | {"reasoning_content": "Hm"}]
    assert render_prompt(build_chat_model(REASONING_BODY), chat).endswith(
        "<think>\nHm\n</think>\n\nThe"
    )


@pytest.mark.parametrize(
    ("template_kwargs", "message"),
    [
        ({"enable_thinkng": False}, "never reads 'enable_thinkng'.*'enable_thinking'"),
        ({"think": False}, "never reads 'think'"),
        ({"add_generation_prompt": False}, "may not set"),
        ("enable_thinking", "must be a mapping"),
    ],
)
def test_ineffective_template_kwargs_are_rejected(template_kwargs, message):
    with pytest.raises(hp.InputError, match=message):
        build_chat_model(PLAIN, THINKING_TOGGLE, chat_template_kwargs=template_kwargs).tokens(
            [QUESTION]
        )


@pytest.mark.parametrize(
    "body", [PLAIN, TRIMMING_BODY, STRINGS_ONLY, BLOCKS_ONLY, CONCATENATING_BODY]
)
def test_string_and_text_block_content_render_identically(body):
    blocks = [{"type": "text", "text": "Name "}, {"type": "text", "text": "a river."}]
    for message in (QUESTION, {"role": "user", "content": blocks}):
        assert (
            render_prompt(build_chat_model(body), [message]) == f"{RENDERED_QUESTION}<assistant>\n"
        )


def test_final_tool_call_is_rendered_as_complete_turn():
    actual = render_prompt(build_chat_model(TOOL_CALL_BODY), [QUESTION, TOOL_CALL])
    assert actual == f"{RENDERED_QUESTION}<assistant>\nfind_river()<end>\n"


@pytest.mark.parametrize(
    ("body", "chat", "message"),
    [
        (
            "{% if m.role != 'system' %}" + PLAIN + "{% endif %}",
            [QUESTION | {"role": "system"}, QUESTION],
            r"loses the content of its message 0 \(system\)",
        ),
        (REASONING_BODY, [QUESTION, build_reply("<think>Hm</think>Nile"), QUESTION], "loses 'Hm'"),
        (PLAIN, [QUESTION, TOOL_CALL], "loses 'find_river'"),
        (
            "{% if loop.index > 1 %}{{ raise_exception('must alternate') }}{% endif %}" + PLAIN,
            [QUESTION, QUESTION],
            "is rejected by the chat template.*must alternate",
        ),
        (PLAIN, [{"role": "user", "text": "Hi"}], r"has \['text'\] in its message 0"),
        (PLAIN, [{"role": None, "content": "Hi"}], "has no role"),
        (PLAIN, [QUESTION, build_reply([{"type": "thinking"}])], "ends with a prefill that has"),
        (
            PLAIN + "{{ m.tool_calls[0].function.name if m.tool_calls }}",
            [QUESTION, TOOL_CALL | {"tool_calls": TOOL_CALL["tool_calls"] * 2}],
            "loses 'find_river'",
        ),
        (PLAIN, [{"role": "user", "content": 7}], "has the content 7"),
    ],
)
def test_unrenderable_chat_is_rejected_with_example_index(body, chat, message):
    with pytest.raises(hp.InputError, match=f"input example 1 {message}"):
        hp.score(build_chat_model(body), [[QUESTION], chat], hp.logit(5))


def test_chats_are_accepted_in_arrays_and_series():
    model, chat = build_chat_model(TOOL_CALL_BODY), [QUESTION | {"tool_calls": None}]
    expected = hp.score(model, [[QUESTION]], hp.loss()).item()
    array = np.array(chat, dtype=object)
    for inputs in (array, [array], pd.Series([array], index=[7])):
        assert hp.score(model, inputs, hp.loss()).item() == expected
    assert model.generate(array, max_new_tokens=2) == model.generate([QUESTION], max_new_tokens=2)
