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


def size(count: float) -> str:
    """A number of bytes, in powers of 1,000.

    >>> size(512), size(1_234_567), size(999_990)
    ('512 B', '1.2 MB', '1.0 MB')
    """
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 999.95 or unit == "TB":
            break
    return f"{count:.1f} {unit}"


def duration(seconds: float) -> str:
    """In the largest unit of which there are two.

    >>> duration(0.25), duration(119), duration(9000), duration(1e6)
    ('0.2 s', '119 s', '2.5 h', '11.6 days')
    """
    units = {"days": 86400, "h": 3600, "min": 60}
    unit = next((name for name, length in units.items() if seconds >= 2 * length), "s")
    return f"{seconds / units.get(unit, 1):,.1f}".removesuffix(".0") + f" {unit}"
