"""Keeps secrets out of all that a run records or prints.

A secret is known by its name, such as `hf_token`, or by a shape that nothing else has. What is
hidden is never compared, so hiding too much is a fault as well: `pad_token` is a setting.
Redacting twice changes nothing more, and the time is linear in the text.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

HIDDEN = "***"

_SERVICE = (
    "api|access|account|admin|anthropic|app|auth|aws|azure|bearer|bot|client|comet|db|gcp|gemini"
    "|gh|github|gitlab|google|hf|hub|huggingface|kaggle|license|mlflow|neptune|oauth|openai"
    "|private|refresh|s3|sas|secret|security|session|slack|smtp|ssh|wandb"
)
_SECRET = "password|passwd|passphrase|secret|credential|api_?key|access_?key"
# The patterns for names are matched against lower-case words joined by underscores.
_ALWAYS = re.compile(
    rf"(?:{_SECRET})s?$|(?:^|_)(?:(?:{_SERVICE})_?(?:keys?|pass|pwd)|access_key_id|auth"
    "|authorization|cookies?|connection_string|webhook(?:_url)?)$"
)
_IF_TEXT = re.compile(rf"(?:^|_)(?:(?:{_SERVICE})_?tokens?$|(?:{_SECRET})_)|^token$")
_IF_RANDOM = re.compile(r"token$|^token_")
# These point to a secret, or say something about it.
_HARMLESS = re.compile(
    r"_(?:arn|dir|env|file|format|id|ids|method|mode|name|path|provider|source|type|uri|url|var)$"
    r"|(?:^|_)(?:bos|cls|eos|mask|pad|per|sep|special|unk)_token$"
)
_WORD = re.compile(r"[A-Z]?[a-z]+3?|[A-Z]+3?(?![a-z])")
_VOCABULARY = re.compile(r"<[^>]*>|\[[^\]]*\]")
_RANDOM = re.compile(r"(?=\S*[0-9])(?=\S*[A-Za-z])[!-~]{6,}|[A-Za-z]{20,}")

# A password may hold @ and /. A colon that digits follow is a port's.
_USER_INFO = re.compile(
    r"(?P<scheme>(?i:https?))?://(?:"
    r"(?P<user>[^\s/:\[]*+):(?![0-9]*+(?:[/?#,;'\")]|\s|$))(?:[^\s/]*|(?:(?!://)[^\s@])*+[^\s/]*)@"
    r"|(?(scheme)[^\s/?#,'\"]*@|(?!)))"
)
_QUERY = re.compile(r"(?<=[?&])([\w.-]++)=[^\s&#'\"]*[^\s&#'\",.:;)\]}]")
# A signature, and the dates that change whenever a URL is signed anew.
_SIGNING = re.compile(r"x-amz-.*|x-goog-.*|sig|signature|key|awsaccesskeyid|expires|sk?[et]", re.I)
_WELL_KNOWN = re.compile(
    r"(?<![\w-])(?:"
    r"(?:hf|gh[oprsu]|github_pat|wandb_v1)_(?=\w{0,40}?[A-Za-z0-9]{20})\w{30,}"
    r"|(?:sk|glpat|xox[abprs])-(?=[\w-]{0,80}?[A-Za-z0-9]{16})[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w.-]{20,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]++\.[\w-]*"
    r"|(?<=[Bb]earer )(?=[\w.~+/=-]*[0-9])[\w.~+/=-]{8,}"
    r")|(?<=PRIVATE KEY-----)[\s\\][A-Za-z0-9+/=\s\\]{16,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
    r"|(?<=api\.telegram\.org/bot)[0-9]+:[\w-]+"
)
# As in `name=`, `'name': `, `name: ` or `--name `.
_NAMING = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]++)"
    r"(?: ?=(?!=) ?|['\"]: ?|(?P<prose>: )|(?P<space> +(?!-)))"
)
_QUOTED = r"'(?:[^'\\\n]|\\.){0,4096}+'" + r'|"(?:[^"\\\n]|\\.){0,4096}+"'
_VALUE = re.compile(
    rf"b?(?P<quoted>{_QUOTED})|(?P<group>[(\[{{][^()\[\]{{}}]*[)\]}}])"
    r"|(?:(?:Basic|Bearer|Token) )?(?:(?![;,&][\w.-]+=)[^\s'\"])*[^\s'\",.:;&)\]}]"
)
_NO_VALUE = {"None": None, "null": None, "True": True, "true": True, "False": False, "false": False}
_OPTION = re.compile(r"(--?[\w.-]+)(?:=(.*))?", re.DOTALL)


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is a secret when it goes by this `name`.

    >>> is_secret("hf_token", "abc"), is_secret("pad_token", "abc"), is_secret("hf_token", None)
    (True, False, False)
    """
    when = _when_secret(name)
    if when is None or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str):
        if when == "always":
            return bool(value)
        is_fit = bool(value if when == "text" else _RANDOM.fullmatch(value))
        return is_fit and not _VOCABULARY.fullmatch(value)
    if when == "text" and isinstance(value, list | tuple):
        return any(isinstance(item, str) and is_secret(name, item) for item in value)
    if when == "text" and isinstance(value, Mapping):  # which may as well be a section of a config
        return any(isinstance(item, str) and _RANDOM.fullmatch(item) for item in value.values())
    return when == "always"


@lru_cache(maxsize=1024)
def _when_secret(name: str) -> Literal["always", "text", "random"] | None:
    """Which values are secrets under this name: all, any text, or text that looks random."""
    words = "_".join(_WORD.findall(name[-80:])).lower()
    if _ALWAYS.search(words):
        return "always"
    if _HARMLESS.search(words):
        return None
    return "text" if _IF_TEXT.search(words) else "random" if _IF_RANDOM.search(words) else None


def redact(value: Any) -> Any:
    """A JSON value without its secrets. A list may be a command line.

    >>> redact({"db": {"password": 1234}, "argv": ["--token", "abc", "--max_tokens", "5"]})
    {'db': {'password': '***'}, 'argv': ['--token', '***', '--max_tokens', '5']}
    """
    if isinstance(value, Mapping):
        return {redact_text(key): redact_named(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_item(value, index) for index in range(len(value))]
    return redact_text(value) if isinstance(value, str) else value


def redact_program(record: Mapping[str, Any]) -> dict[str, Any]:
    """A start note or a manifest's bookmarks, which an older release wrote with their secrets."""
    program = record.keys() & {"config", "policy", "storage"}
    return {key: redact(value) if key in program else value for key, value in record.items()}


def redact_named(name: str, value: Any) -> Any:
    return HIDDEN if is_secret(name, value) else redact(value)


def _redact_item(items: Sequence[Any], index: int) -> Any:
    item, before = items[index], items[index - 1] if index else ""
    if not isinstance(item, str):
        return redact(item)
    if option := _OPTION.fullmatch(item):
        if _is_secret_text(option[1], option[2] or ""):
            return f"{option[1]}={HIDDEN}"
    elif _is_bare_option(before) and _is_secret_text(before, item):
        return HIDDEN
    return redact_text(item)


def _is_bare_option(item: object) -> bool:
    return isinstance(item, str) and "=" not in item and _OPTION.fullmatch(item) is not None


def _is_secret_text(name: str, text: str) -> bool:
    """For a value that was written without quotes, and so may be a number or a flag."""
    is_number = re.fullmatch(r"-?[0-9.]{1,12}(?:e-?[0-9]+)?", text)
    return is_secret(name, 0 if is_number else _NO_VALUE.get(text, text))


def redact_url(url: str) -> str:
    """`url` without a password, a token or a signature. It still tells one place from another.

    >>> redact_url("sftp://me:p@ss@host/run?token=abc&version=2")
    'sftp://me@host/run?token=***&version=2'
    """
    url = _USER_INFO.sub(_without_password, url)
    return _WELL_KNOWN.sub(HIDDEN, _QUERY.sub(_without_signature, url))


def _without_password(found: re.Match[str]) -> str:
    # On the web, a token often stands in the user's place. Elsewhere the user says which files.
    return f"{found['scheme']}://" if found["scheme"] else f"://{found['user']}@"


def _without_signature(found: re.Match[str]) -> str:
    name, _, value = found[0].partition("=")
    is_hidden = _SIGNING.fullmatch(name) or _is_secret_text(name, value)
    return f"{name}={HIDDEN}" if is_hidden else found[0]


def redact_text(text: str) -> str:
    """Any `text`, such as an exception's or an object's, without the secrets in it.

    >>> redact_text("Client(api_key='abc', max_tokens=5) cannot reach https://me:pw@host/v1")
    "Client(api_key='***', max_tokens=5) cannot reach https://host/v1"
    """
    text = redact_url(text)
    pieces, done = [], 0
    for naming in _NAMING.finditer(text):
        if naming.start() >= done and (found := _secret_after(naming)):
            quote = (found["quoted"] or "")[:1] or ("'" if found["group"] else "")
            pieces += [text[done : found.start()], quote + HIDDEN + quote]
            done = found.end()
    return "".join([*pieces, text[done:]])


def _secret_after(naming: re.Match[str]) -> re.Match[str] | None:
    name = naming["name"]
    if (naming["space"] and not name.startswith("--")) or not _when_secret(name):
        return None
    if not (found := _VALUE.match(naming.string, naming.end(), naming.end() + 8192)):
        return None
    value = found["quoted"][1:-1] if found["quoted"] else found[0]
    if naming["prose"] and not _RANDOM.fullmatch(value.rpartition(" ")[2]):
        return None  # as in "unexpected token: else"
    is_hidden = is_secret(name, value) if found["quoted"] else _is_secret_text(name, value)
    return found if is_hidden else None
