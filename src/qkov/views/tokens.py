"""Users' text, made visible and kept from acting as markup."""

import html

from qkov.text.token import Token


def printable(text: str) -> str:
    """Control characters as escapes, so that none reaches a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(token: str) -> str:
    return f'"{printable(token)}"'


def shown(cell: object) -> str:
    match cell:
        case None:
            return ""
        case Token():
            return quoted(cell)
        case bool():
            return "yes" if cell else ""
        case float():
            return f"{cell + 0.0:.3f}"
        case list():
            return " ".join(map(shown, cell))
    return printable(str(cell))


def for_plotly(text: str) -> str:
    """Plotly reads tags in labels, and formulas between dollar signs."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")
