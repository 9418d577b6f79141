"""Tokenizers and conversations for testing chat formats."""

import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from offbeat.chat.probing import accept_plain_text, turn_end_tokens
from offbeat.chat.renderer import Renderer
from offbeat.config import Data

_MARKER = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</assistant>")


def byte_tokenizer(template, end="<|im_end|>", special=()):
    """Each byte is a token, and each marker in the template a special one."""
    marks = list(dict.fromkeys(["<s>", end, *special, *_MARKER.findall(str(template))]))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(marks + sorted(split.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = split, decoders.ByteLevel()
    core.add_special_tokens(marks)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, chat_template=template
    )


def renderer_of(tokenizer, **data):
    accept_plain_text(tokenizer)
    ends = turn_end_tokens(tokenizer, data.get("chat_template_kwargs", {})) | {tokenizer.eos_token_id}
    ends |= {
        at for text, at in tokenizer.get_added_vocab().items() if text == "<|im_end|>"
    }  # as Olmo 3's config does
    return Renderer(tokenizer, Data(**data), None, ends)


def chatml(turn="{{ m.content }}", opening="", roles=("system", "user", "assistant", "tool")):
    """Writes a template that shows the model's turns as `turn` does, and opens a new one with `opening`."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        f"{{% for m in messages if m.role in {list(roles)} %}}"
        "<|im_start|>{{ m.role ~ '\n' }}{% if m.role == 'assistant' %}" + turn + "{% else %}{{ m.content }}"
        "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}" + opening + "{% endif %}"
    )


def with_calls(call):
    return chatml(
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", *calls, **more):
    return {"role": "assistant", "content": text} | ({"tool_calls": list(calls)} if calls else {}) | more


def result(text, **more):
    return {"role": "tool", "content": text} | more


def schema(name, **types):
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    return {
        "name": name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": properties},
    }
