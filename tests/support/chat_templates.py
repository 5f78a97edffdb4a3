"""A tiny model with a byte-level tokenizer and a chat template that each test configures."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import hookpatch as hp

from support.zoo import build_tiny_model

QUESTION = {"role": "user", "content": "Name a river."}


def build_chat_model(message_body="{{ m.content }}", reply_suffix="", **wrap_options):
    """`message_body` renders the message `m`, and `reply_suffix` ends the generation prompt."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>\n" + message_body + "<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<assistant>\n" + reply_suffix + "{% endif %}"
    )
    module = build_tiny_model("llama", vocab_size=256, num_hidden_layers=2)
    return hp.wrap(module, tokenizer, **wrap_options)
