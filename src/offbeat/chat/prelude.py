"""This module holds the Jinja that goes in front of a chat template, to make up for what it cannot show.

Each piece rewrites `messages`, and leaves alone a conversation that does not need it. Since it is part of the
template, an exported model writes what was trained wherever it is loaded.
"""

import json

HERMES_CALL = (
    "<tool_call>\n"
    """{"name": "the function's name", "arguments": {"an argument's name": "its value"}}\n"""
    "</tool_call>"
)


def _joined(*contents: str) -> str:
    """Writes the expression that joins contents, any of which may be a list of parts with pictures."""
    as_parts = (f"([{{'type': 'text', 'text': {one}}}] if {one} is string else {one})" for one in contents)
    are_text = " and ".join(f"{one} is string" for one in contents if not one.startswith("'"))
    return f"{' ~ '.join(contents)} if {are_text} else {' + '.join(as_parts)}"


def _for_each_message(body: str) -> str:
    return (
        "{%- set rewritten = namespace(messages=[]) -%}\n{%- for message in messages -%}\n"
        + body
        + "{%- set rewritten.messages = rewritten.messages + [message] -%}\n"
        + "{%- endfor -%}\n{%- set messages = rewritten.messages -%}\n"
    )


def tools_described(example: str) -> str:
    """Writes the piece that lists the tools in the system message, and asks for calls in the example's form."""
    ending = json.dumps(f"\n</tools>\nWrite each call in this form:\n{example}", ensure_ascii=False)
    with_guide = _joined("messages[0].content", r"'\n\n'", "guide")
    return (
        r"""{%- if tools -%}
{%- set schemas -%}{%- for tool in tools -%}{{- '\n' ~ (tool.function or tool) | tojson -}}{%- endfor -%}{%- endset -%}
{%- set guide = 'You can call these functions, given as JSON schemas:\n<tools>' ~ schemas ~ """
        + ending
        + """ -%}
{%- if messages[0].role == 'system' -%}
{%- set messages = [dict(messages[0], content="""
        + with_guide
        + """)] + messages[1:] -%}
{%- else -%}
{%- set messages = [{'role': 'system', 'content': guide}] + messages -%}
{%- endif -%}
{%- set tools = none -%}
{%- endif -%}
"""
    )


CALLS_AS_TEXT = _for_each_message(
    r"""{%- if message.tool_calls -%}
{%- set content -%}
{{- message.content if message.content is string else (message.content or []) | join(attribute='text') -}}
{%- for call in message.tool_calls -%}
{{- '\n' if message.content or not loop.first -}}
{{- '<tool_call>\n{"name": ' ~ call.function.name | tojson ~ ', "arguments": ' -}}
{{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson -}}
{{- '}\n</tool_call>' -}}
{%- endfor -%}
{%- endset -%}
{%- set message = dict(message | items | rejectattr('0', 'eq', 'tool_calls'), content=content) -%}
{%- endif -%}
"""
)

ARGUMENTS_AS_TEXT = _for_each_message(
    """{%- if message.tool_calls -%}
{%- set written = namespace(calls=[]) -%}
{%- for call in message.tool_calls -%}
{%- set text = call.function.arguments if call.function.arguments is string else call.function.arguments | tojson -%}
{%- set written.calls = written.calls + [dict(call, function=dict(call.function, arguments=text))] -%}
{%- endfor -%}
{%- set message = dict(message, tool_calls=written.calls) -%}
{%- endif -%}
"""
)

# Neighbours are joined, since such templates want the roles to alternate.
RESULTS_AS_USER = _for_each_message(
    """{%- set joins = not loop.first and 'tool' in [message.role, loop.previtem.role] -%}
{%- if message.role == 'tool' -%}
{%- set result = message.content if message.content is sequence else message.content | string -%}
{%- set message = {'role': 'user', 'content': """
    + _joined(r"'<tool_response>\n'", "result", r"'\n</tool_response>'")
    + """} -%}
{%- endif -%}
{%- if joins and message.role == 'user' and rewritten.messages[-1].role == 'user' -%}
{%- set message = dict(message, content="""
    + _joined("rewritten.messages[-1].content", r"'\n'", "message.content")
    + """) -%}
{%- set rewritten.messages = rewritten.messages[:-1] -%}
{%- endif -%}
"""
)

SYSTEM_AS_USER = (
    """{%- if messages[0].role == 'system' and messages[1:] and messages[1].role == 'user' -%}
{%- set messages = [dict(messages[1], content="""
    + _joined("messages[0].content", r"'\n\n'", "messages[1].content")
    + """)] + messages[2:] -%}
{%- elif messages[0].role == 'system' -%}
{%- set messages = [dict(messages[0], role='user')] + messages[1:] -%}
{%- endif -%}
"""
)

# Mistral's older templates write the system message before the newest user message, but only while that is the last.
SYSTEM_KEPT = (
    """{%- if messages[0].role == 'system' and messages[-1].role != 'user' -%}
{%- set newest = namespace(at=0) -%}
{%- for message in messages -%}
{%- set newest.at = loop.index0 if message.role == 'user' else newest.at -%}
{%- endfor -%}
{%- if newest.at -%}
{%- set messages = messages[1:newest.at] + [dict(messages[newest.at], content="""
    + _joined("messages[0].content", r"'\n\n'", "messages[newest.at].content")
    + """)] + messages[newest.at + 1:] -%}
{%- endif -%}
{%- endif -%}
"""
)

# Many vision models' templates read only a list of parts, and silently drop a message that is plain text.
TEXT_AS_PARTS = _for_each_message(
    """{%- if message.content is string -%}
{%- set message = dict(message, content=[{'type': 'text', 'text': message.content}]) -%}
{%- endif -%}
"""
)

# This is the whole template of a model that has none. No space follows the last colon, since a word has its own.
DIALOGUE = r"""{%- for message in messages -%}
{{- '\n\n' if not loop.first -}}
{{- message.role | title ~ ': ' if message.role != 'system' -}}
{{- message.content -}}
{{- eos_token if message.role == 'assistant' and not loop.last and loop.nextitem.role == 'tool' -}}
{%- endfor -%}
{{- '\n\nAssistant:' if add_generation_prompt -}}
"""
