"""Builds HTML so that text is escaped unless it came from `tag`."""

from __future__ import annotations

import html
from collections.abc import Iterable

from nanguard.core.incident import printable


class Markup(str):
    """Text that is already HTML."""


Content = str | None | Iterable["Content"]


def tag(name: str, *contents: Content, **attributes: object) -> Markup:
    """An element. In attribute names `class_` is `class`, and `aria_label` is `aria-label`."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_escape(_attribute(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{''.join(pairs)}>{join(contents)}</{name}>")


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(_escape(content))
    return Markup("".join(map(join, content or ())))


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _escape(text: str) -> str:
    return html.escape(text if text.isprintable() else printable(text))
