"""This module fills in `data.template`. `str.format` would reach into attributes and trip over LaTeX and JSON."""

import re

_PIECE = re.compile(
    r"""
      (?P<newline> \\n(?![a-z]) )                          # as typed in a shell; \neq is LaTeX
    | \{\{ (?P<escaped> [^{}]* ) \}\}
    | \\[a-zA-Z]+ (?: \{ [^{}]* \} )+ | \^\{ [^{}]* \}     # LaTeX: \boxed{answer} must not leak the gold
    | \{ \s* (?P<field> [^\W\d] [\w .()/#?-]* ) \}
    """,
    re.VERBOSE,
)


def template_fields(template: str) -> list[str]:
    """Returns the columns that a template names: `{a} and {{b}}` gives `["a"]`."""
    return [piece["field"].strip() for piece in _PIECE.finditer(template) if piece["field"]]


def fill_template(template: str, cells: dict[str, str]) -> str:
    def replacement(piece: re.Match[str]) -> str:
        if piece["field"]:
            return cells[piece["field"].strip()]
        if piece["escaped"] is not None:
            return "{" + piece["escaped"] + "}"
        return "\n" if piece["newline"] else piece[0]

    return _PIECE.sub(replacement, template)
