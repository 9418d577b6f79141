"""`data.template`. Not `str.format`, which reaches into attributes and trips over LaTeX and JSON braces."""

import re
from dataclasses import dataclass
from typing import Any

from offbeat.data.answers import answer_text

_PIECE = re.compile(
    r"""
      (?P<newline> \\n(?![a-z]) )                          # as typed in a shell; \neq is LaTeX
    | \{\{ (?P<escaped> [^{}]* ) \}\}
    | \\[a-zA-Z]+ (?: \{ [^{}]* \} )+ | \^\{ [^{}]* \}     # LaTeX: \boxed{answer} must not leak the gold
    | \{ \s* (?P<field> [^\W\d] [\w .()/#?-]* ) \}
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Template:
    texts: tuple[str, ...]  # before, between and after the fields
    fields: tuple[str, ...]

    def fill(self, cells: list[Any]) -> str:
        filled = (_cell_text(cell) + text for cell, text in zip(cells, self.texts[1:], strict=True))
        return self.texts[0] + "".join(filled)


def parse_template(template: str) -> Template:
    texts, fields, end = [""], [], 0
    for piece in _PIECE.finditer(template):
        texts[-1] += template[end : piece.start()]
        end = piece.end()
        if piece["field"]:
            fields.append(piece["field"].strip())
            texts.append("")
        elif piece["escaped"] is not None:
            texts[-1] += "{" + piece["escaped"] + "}"
        else:
            texts[-1] += "\n" if piece["newline"] else piece[0]
    texts[-1] += template[end:]
    return Template(tuple(texts), tuple(fields))


def _cell_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else answer_text(cell) or ""
