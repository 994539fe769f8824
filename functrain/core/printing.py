"""An object's text without what differs from one process to the next."""

import re

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}")
# A dict has a colon outside these, and a template's {field} is a bare word.
_ITEM = r"""(?:'[^']*'|"[^"]*"|<[^<>]*>|\([^()]*\)|[^,:'"<>(){}\s])++"""
_SET = re.compile(rf"\{{((?!(?!None)[A-Za-z_]\w*,){_ITEM}(?:, {_ITEM})++)\}}")
_LIKE_AN_OBJECT = re.compile(r"<.*>|[\w.]+\(.*\)|\{.*\}", re.DOTALL)


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def printed(text: str) -> str:
    """The `text` of an object, with no addresses and with its sets in order.

    >>> printed("Adapter(layers={'v', 'q'}, act=<function gelu at 0x7f10c8a3e2a0>)")
    "Adapter(layers={'q', 'v'}, act=<function gelu>)"
    """
    return _SET.sub(_in_order, without_addresses(text))


def _in_order(found: re.Match[str]) -> str:
    return "{" + ", ".join(sorted(re.findall(_ITEM, found[1]))) + "}"


def steady(text: str) -> str:
    """The same for a `text` that may be a user's own, such as a prompt, which stays as it is."""
    return printed(text) if _LIKE_AN_OBJECT.fullmatch(text) else without_addresses(text)


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or change its colours. Line ends are kept."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
