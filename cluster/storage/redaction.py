"""Take secrets out of text: by their place in a URL, and by value once they have been seen in a URL or a variable."""

import os
import re
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"
# In text, a URL ends at a space, a closing tag or the next URL; one that a double quote opens also ends at the next.
_END = r"</|(?:::|[,/])[a-z][a-z0-9+]{1,30}://"
_URL = re.compile(rf'(?:(?<=")()|\b)([A-Za-z][A-Za-z0-9+.-]{{0,40}})://((?:(?!{_END})(?(1)(?:\\.|[^\s"])|\S))*)')
_WHOLE_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_SECRET_NAME = r"\w*(?:SECRET|TOKEN|PASSWORD|PASSWD|PWD|_KEY|SIG|SIGNATURE|CONNECTION_STRING)"
_SECRET_VARIABLE = re.compile(r"(?!(OLD)?PWD$)" + _SECRET_NAME)
_URL_VARIABLE = re.compile(r"WDS_.*|.*(URI|URL|URL_S3|ENDPOINT|ADDRESS|HOST|PROXY)", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(rf"[?#&;](?:[\w-]*-)?(?:{_SECRET_NAME}|KEY)=(.*?)(?=[&;][\w-]+=|\Z)", re.I | re.DOTALL)
# In a bucket, `?` is also a glob's wildcard, and `#` and `;` may be part of a name.
_QUERY = re.compile(rf"[?#][\w.-]+=|;{_SECRET_NAME}=", re.IGNORECASE)
_WEB_QUERY = re.compile(rf"\?|#[\w.-]+=|;{_SECRET_NAME}=", re.IGNORECASE)
_HARMLESS = re.compile(
    r"(application_name|charset|check_same_thread|(connect_)?timeout|driver|host|mode|port|sslmode|sslrootcert|uri"
    r"|versionId)=[\w.+/%-]*"
)
_HOST_AND_PORT = re.compile(r"(localhost|[\w-]+(\.[\w-]+)+|\[[0-9a-fA-F:]+\]):\d+[/?]")

_seen: frozenset[str] = frozenset()


def redact(text: str) -> str:
    """Return `text` without its URLs' user names, passwords and queries, or any secret that this process was given."""
    variables = tuple((name, os.environ.get(name, "")) for name in os.environ if _may_hold_one(name))
    if known := _known(_seen, variables):
        text = known.sub(HIDDEN, text)
    return _URL.sub(_redact_match, text) if "://" in text else text


def redact_url(url: str) -> str:
    """Redact text that is one URL or address, even with spaces in it. From now on `redact` knows its secrets."""
    global _seen
    shown, secrets = _split_whole(url)
    _seen |= secrets
    return shown


def _redact_match(match: re.Match[str]) -> str:
    rest = match[3].rstrip("'\"`)>,.:")  # the sentence's, more likely than the URL's
    return f"{match[2]}://{_split(match[2], rest)[0]}{match[3][len(rest) :]}"


def _split_whole(url: str) -> tuple[str, set[str]]:
    if match := _WHOLE_URL.fullmatch(url):
        shown, secrets = _split(match[1], match[2])
        return f"{match[1]}://{shown}", secrets
    return (url, set()) if url.startswith(("/", ".", "~")) else _split("", url)


def _split(scheme: str, rest: str) -> tuple[str, set[str]]:
    """Split what follows `scheme://` into the part that may be shown and the secrets.

    People do not escape passwords, so one may hold any of `/@?#`. Where a URL reads two ways, both are hidden.
    """
    is_web = scheme.lower() in ("http", "https")
    secrets = set(_SECRET_PARAMETER.findall(rest))
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    query = (_WEB_QUERY if is_web else _QUERY).search(rest)
    has_password = ":" in authority and not (is_web and _HOST_AND_PORT.match(rest))
    if has_password and "@" in rest:
        user, _, place = rest.rpartition("@")
        secrets.add(user.partition(":")[2])
        if query and query.start() < len(user):
            return HIDDEN, secrets | {rest, rest[: query.start()].rpartition("@")[0].partition(":")[2]}
        rest = place
    elif "@" in authority and not scheme.startswith(("abfs", "az")):  # Azure writes container@account
        secrets.add(authority.rpartition("@")[0])
        rest = rest[authority.rindex("@") + 1 :]
    if query := (_WEB_QUERY if is_web else _QUERY).search(rest):
        whole = rest[query.start() + 1 :]
        if re.search(r'[\s"<]', whole):  # in a sentence, it would seem to end there
            secrets.add(whole)
        harmless = [] if is_web else list(filter(_HARMLESS.fullmatch, whole.split("&")))
        rest = rest[: query.start()]
        if harmless:
            rest += "?" + "&".join(harmless)
    return rest, secrets


@lru_cache(maxsize=1024)
def _may_hold_one(variable: str) -> bool:
    return bool(_SECRET_VARIABLE.fullmatch(variable) or _URL_VARIABLE.fullmatch(variable))


@lru_cache(maxsize=1)
def _known(seen: frozenset[str], variables: tuple[tuple[str, str], ...]) -> re.Pattern[str] | None:
    """Return a pattern that matches every known secret in any of its spellings, or None if there is none."""
    secrets = set(seen)
    for name, value in variables:
        secrets |= {value} if _SECRET_VARIABLE.fullmatch(name) else _split_whole(value)[1]
    spellings = {
        spelling
        for secret in secrets
        # To hide every `postgres` or `1234` would garble paths, and would give the password away.
        if (len(secret) >= 8 and not re.fullmatch("[a-z]{8,10}", secret)) or re.search(r"\S\s+\S", secret)
        for spelling in (
            secret,
            unquote(secret),
            quote(secret),
            quote(secret, ""),
            quote_plus(secret),
            repr(secret)[1:-1],
        )
    }
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))) if spellings else None
