"""Markdown in which a user's text stays text."""

import html
import re

# An underscore inside a word, as in masked_fill, is no markup.
_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^(?=[-+] )|^\d+(?=[.)] )")  # up to where its backslash goes


def escape(text: object) -> str:
    one_line = " ".join(str(text).split())
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(one_line, quote=False))
    return _LIST_MARKER.sub(r"\g<0>\\", escaped)


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def to_html(markdown: str) -> str:
    """Any HTML in the source comes out as text."""
    import mistune

    # mistune's own escape=True would also show "&lt;" as those four characters.
    class Renderer(mistune.HTMLRenderer):
        def inline_html(self, html: str) -> str:
            return mistune.escape(html)

        def block_html(self, html: str) -> str:
            return f"<p>{mistune.escape(html)}</p>\n"

    return str(mistune.create_markdown(renderer=Renderer(escape=False), plugins=["table"])(markdown))


def to_cell_output(markdown: str) -> str:
    """HTML for a notebook. Jupyter's Markdown would set what lies between two dollar signs as a formula."""
    return f'<div class="mathjax_ignore tex2jax_ignore">{to_html(markdown)}</div>'


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
