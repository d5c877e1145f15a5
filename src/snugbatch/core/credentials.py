"""Taking credentials out of what is shown or stored. Where a URL can be read in two ways, more is taken out."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
# One slash will do, since `Path` makes one of the two.
_SCHEME = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+):/+")
_URL_IN_TEXT = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]+:/\S*")
_NEXT_IN_CHAIN = re.compile(r"::(?=\w+:/)")
# In these, what stands before the `@` is a container, and not a user.
_AZURE = ("abfs", "abfss", "az", "wasb", "wasbs")

_PUBLIC_OPTION = re.compile("endpoint|endpoint_url|region|region_name|profile|project|account_name|host")
_SECRET_VARIABLE = re.compile("key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
_AUTHORIZATION = r"(?:(?<=Basic )|(?<=Bearer ))[\w+/=.~-]+"
_DELIMITERS = re.compile(r"[\s:/@?&=#;]+")
# Anything shorter is hidden only as a whole word, and not at all if it comes from the environment.
_SHORTEST = 6
_HIDDEN = "***"


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.match(path))


def without_credentials(path: str) -> str:
    """A URL without its user, password and query. Any other path stays as it is."""
    return "::".join(shown for shown, _ in map(_parted, _NEXT_IN_CHAIN.split(path)))


def without_secrets(text: str) -> str:
    """Text in which no URL has credentials."""
    return _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), text) if ":/" in text else text


def client_error(error: Exception, url: str, options: Mapping[str, object]) -> str:
    """What a client said, without any part of the secrets in its URL, its options and the environment."""
    given = {secret for _, secret in map(_parted, _NEXT_IN_CHAIN.split(url))} | set(_secrets_in(options))
    variables = {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    # A client may cut a secret at a delimiter, and may escape it or unescape it.
    pieces = {piece for secret in given for piece in _DELIMITERS.split(f"{secret} {unquote(secret)}")}
    secrets = (given | pieces | {value for value in variables if len(value) >= _SHORTEST}) - {""}
    forms = {form for secret in secrets for form in (secret, quote(secret, "", errors="replace"), repr(secret)[1:-1])}
    patterns = [_pattern(form) for form in sorted(forms, key=len, reverse=True)]
    text = re.sub("|".join([*patterns, _AUTHORIZATION]), _HIDDEN, str(error), flags=re.IGNORECASE)
    return f"{type(error).__name__}: {without_secrets(text)}"


def _parted(url: str) -> tuple[str, str]:
    """What may be shown of a URL, and what may not."""
    if not (scheme := _SCHEME.match(url)):
        return url, ""
    rest = url[scheme.end() :]
    authority = "" if scheme[0].endswith("///") else rest.partition("/")[0]
    # A password may hold a slash. Without one, an `@` after a slash is the path's, as in a revision on the Hub.
    user = (rest if ":" in authority else authority).rpartition("@")[0]
    if "?" in user:  # That `@` may as well lie in the query.
        return scheme[0] + _HIDDEN, rest
    if scheme[1] in _AZURE and ":" not in user:
        user = ""
    place, _, query = rest[len(user) :].removeprefix("@").partition("?")
    return scheme[0] + place, f"{user} {query}".strip()


def _secrets_in(option: object) -> Iterator[str]:
    """Every text among a client's options, but for the few that are known to be public."""
    if isinstance(option, str | bytes):
        yield os.fsdecode(option)
    elif isinstance(option, Mapping):
        for name, value in option.items():
            yield from [_parted(str(value))[1]] if _PUBLIC_OPTION.fullmatch(str(name)) else _secrets_in(value)
    elif isinstance(option, list | tuple):
        for item in option:
            yield from _secrets_in(item)


def _pattern(secret: str) -> str:
    return re.escape(secret) if len(secret) >= _SHORTEST else rf"(?<!\w){re.escape(secret)}(?!\w)"
