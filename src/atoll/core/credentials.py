"""Find credentials, and keep them out of what a run stores.

A credential is recognised by its place (a URL's password), its form (`sk-...`), or its variable's name (`api_key`).
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from atoll.core.errors import UserError

MASK = "<hidden>"
# Shorter values are dummies, such as "x", which any text may contain by chance.
MIN_LENGTH = 6
MIN_KEY_LENGTH = 8  # for the value of an environment variable
# In a stored recipe, each credential is replaced by the name of an environment variable that can restore it.
PLACEHOLDER = re.compile(r"\$\{(ATOLL_HIDDEN_\w+)\}")
_INTEGER = "_AS_INTEGER"  # this ends the variable's name if the credential was a number

_PASSWORD_NAME = re.compile(
    r"(?i)(pass(word|wd|phrase)|(^|[^a-z])(?<!_to_)(pass|pwd|pw)"  # FAIL_TO_PASS is a list of tests
    r"|(client|app).?secret|credential|authorization|cookie"
    r"|(api|access|secret|private|auth|bearer|session).?(key|token))s?$"
)
# These also name things such as a column or an end token, so the value must look like a key too.
_KEY_NAME = re.compile(r"(?i)(key|token|secret|auth|sig|signature)s?$")
_KEY_VALUE = re.compile(r"(?=.*[0-9]|.{16})(?![0-9]{1,11}$)[^\s/$<\[]\S{7,}")
# This also matches the form of Go's MySQL driver, which has no scheme. After a port, an `@` is part of the path.
_URL_PASSWORD = re.compile(
    r"(?:://[^\s/:@'\"]{0,200}|(?<![\w:/])\w{1,64}(?=:[^\s/]{1,200}@(?:tcp|unix)\())"
    r":(?![0-9]{1,5}/)([^\s'\"]{1,500}?)@(?![^\s/'\"]{0,200}@)"
)
_KNOWN_FORMS = re.compile(
    r"(?<![\w-])(?:(?:sk|pk|rk|xai|tml|tvly|glpat|xox[abprs])-(?=[\w-]{0,200}[0-9A-Z])[\w-]{16,}"
    r"|(?:hf|gsk|gh[pousr]|github_pat|sk_live|sk_test)_[A-Za-z0-9_]{20,}(?<=[A-Za-z0-9]{12})"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
)
_BEARER = re.compile(r"\b(?:Bearer|Basic) ((?=[\w.~+/=-]{0,200}[0-9=])[\w.~+/=-]{8,})")
# This matches `password=x`, `"api_key": "x"`, `Incorrect API key provided: x` and `--token x`.
_NAMED = re.compile(
    r"""(?<![\w$-])(?=(?:(?P<name>(?:(?i:api) )?[\w-]{2,60})(?: provided)?["']?(?: ?=|:) ?|--(?P<flag>[\w-]{2,60}) )"""
    r"""["']?(?P<value>[^\s"'&;,)}]+))"""
)
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,50}-----|\Z)")
_ALREADY_HIDDEN = re.compile(rf"{MASK}|\$\{{?[A-Z_][A-Z0-9_]*\}}?")
_URL_USER = re.compile(r"://[^\s/]*@")
_URL_QUERY = re.compile(r"(/[^\s/?]*)\?[\w.-]+=[^\s'\"]*")  # requests quotes the path without its host
# Below these keys of a recipe, the names are the user's own.
_USERS_OWN = re.compile(r"(^|\.)(options|args|command|env|headers)(\.|$)")
_PROSE = re.compile(r"(^|\.)(system|instructions|prompt|rubric|template)$")

_learned: dict[str, str] = {}  # the credentials in this process's recipes and user code, and what replaces each


def is_credential(name: str, value: str) -> bool:
    """Return whether `value` is a credential, given the `name` of its variable or setting."""
    if not value or PLACEHOLDER.search(value) or value == MASK:
        return False
    if value.startswith("/") and re.search("(?i)(pwd|credentials|key)$", name):  # the name of a file
        return False
    return bool(_PASSWORD_NAME.search(name) or (_KEY_NAME.search(name) and _KEY_VALUE.fullmatch(value)))


def _spans(text: str, named: bool) -> list[tuple[int, int]]:
    """Return where the credentials are, in order and without overlaps. With `named`, look for `name=value` too."""
    found = [match.span(1) for pattern in (_URL_PASSWORD, _BEARER) for match in pattern.finditer(text)]
    found += [match.span() for match in _KNOWN_FORMS.finditer(text)]
    if named:
        for match in _NAMED.finditer(text):
            if is_credential(match["name"] or match["flag"], match["value"]):
                found.append(match.span("value"))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if (not spans or start >= spans[-1][1]) and not _ALREADY_HIDDEN.fullmatch(text, start, end):
            spans.append((start, end))
    return spans


def _replaced(text: str, spans: list[tuple[int, int]], replacement: Callable[[str], str]) -> str:
    parts = []
    position = 0
    for start, end in spans:
        parts += [text[position:start], replacement(text[start:end])]
        position = end
    return "".join([*parts, text[position:]])


def hide(values: Any) -> tuple[Any, dict[str, str]]:
    """Return a recipe's values with a placeholder for each credential, and the variables that restore them."""
    variables: dict[str, str] = {}

    def placeholder(path: str, secret: str) -> str:
        name = "ATOLL_HIDDEN_" + re.sub(r"[^A-Z0-9]+", "_", path.upper())
        while name in variables:
            name += "_"
        variables[name] = secret
        return f"${{{name}}}"

    def walk(value: Any, path: str, name: str) -> Any:
        if isinstance(value, dict):
            return {key: walk(item, f"{path}.{key}".lstrip("."), str(key)) for key, item in value.items()}
        if isinstance(value, list):
            items = []
            flag = ""  # in a command, a value is named by the flag before it
            for index, item in enumerate(value):
                items.append(walk(item, f"{path}.{index}", flag or name))
                flag = item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else ""
            return items
        user_named = bool(_USERS_OWN.search(path)) and not _PROSE.search(path)
        if user_named and type(value) is int and value >= 1000 and _PASSWORD_NAME.search(name):
            return placeholder(f"{path}{_INTEGER}", str(value))
        if not isinstance(value, str):
            return value
        spans = [(0, len(value))] if user_named and is_credential(name, value) else _spans(value, named=user_named)
        if not spans and user_named and value in _in_environment():
            spans = [(0, len(value))]
        return _replaced(value, spans, lambda secret: placeholder(path, secret))

    return walk(values, "", ""), variables


def restore(values: Any) -> Any:
    """Undo `hide`, with the values in the environment. Raises `UserError`."""

    def secret(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UserError(f"a credential was left out when this recipe was stored: set {match[1]} to it")
        return os.environ[match[1]]

    def restored(text: str) -> Any:
        if not PLACEHOLDER.search(text):
            return text  # a copy would lose its class, which may say where it was written
        value = PLACEHOLDER.sub(secret, text)
        return int(value) if text.endswith(f"{_INTEGER}}}") and value.isdecimal() else value

    return map_text(values, restored)


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy of a JSON-like value with each string changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def find_in_variables(variables: Mapping[Any, Any], depth: int = 2) -> Iterator[str]:
    """Yield the credentials among Python's variables, and in the dicts and objects that those refer to."""
    for name, value in list(variables.items())[:500]:
        if not isinstance(name, str) or name.startswith("__"):
            continue
        if type(value) is str and len(value) < 4096:
            if is_credential(name, value):
                yield value
            else:
                yield from _URL_PASSWORD.findall(value)
        elif depth and type(value) is dict:
            yield from find_in_variables(value, depth - 1)
        elif depth and not callable(value) and type(value).__name__ != "module":
            try:
                yield from find_in_variables(object.__getattribute__(value, "__dict__"), depth - 1)
            except AttributeError:
                continue


def learn(secrets: Iterable[str]) -> None:
    """From now on, `redact` hides these wherever they appear."""
    _learned.update(dict.fromkeys(secrets, MASK))


def learn_variables(names: Iterable[str]) -> None:
    """From now on, `redact` replaces the values of these environment variables by their names."""
    _learned.update({os.environ[name].strip(): f"${name}" for name in names if name in os.environ})


def _in_environment() -> dict[str, str]:
    """Return the credentials in the environment, and what replaces each."""
    return _of_environment(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _of_environment(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in variables:
        named = name.endswith(("KEY", "TOKEN", "SECRET")) or is_credential(name, value)
        if named and len(value.strip()) >= MIN_KEY_LENGTH:
            found[value.strip()] = f"${name}"
        found |= dict.fromkeys(_URL_PASSWORD.findall(value), MASK)
    return found


def redact(text: str, also: Iterable[str] = ()) -> str:
    """Mask the known credentials in `text`, those in `also`, and anything that has the form of one."""
    known = dict.fromkeys(also, MASK) | _learned | _in_environment()
    for secret in sorted(known, key=len, reverse=True):
        for spelling in {secret, quote(secret, safe="", errors="replace"), unquote(secret)}:
            if len(spelling) >= MIN_LENGTH:
                text = text.replace(spelling, known[secret])
    return _replaced(text, _spans(text, named=False), lambda _: MASK)


def redact_variables(text: str, names: Iterable[str]) -> str:
    """Replace the values of these environment variables by their names, and change nothing else."""
    for name in names:
        value = os.environ.get(name, "").strip()
        if len(value) >= MIN_KEY_LENGTH:
            text = text.replace(value, f"${name}")
    return text


def redact_error(text: str, also: Iterable[str] = ()) -> str:
    """Redact an error. It may quote anything, so it also loses URLs' queries, and values named like credentials."""
    text = _PRIVATE_KEY.sub(MASK, redact(text, also))
    text = _URL_QUERY.sub(r"\1", _URL_USER.sub("://", text))
    return _replaced(text, _spans(text, named=True), lambda _: MASK)


def redact_observation(text: str) -> str:
    """Redact what the model is shown.

    A task may be about a password, so this hides only known URL passwords, the environment's keys, and the variables
    that the recipe lists as secrets.
    """
    if "://" in text:
        spans = [match.span(1) for match in _URL_PASSWORD.finditer(text) if match[1] in _learned | _in_environment()]
        text = _replaced(text, spans, lambda _: MASK)
    for secret, name in _in_environment().items():
        if secret in text and _KEY_VALUE.fullmatch(secret):
            text = text.replace(secret, name)
    for secret, replacement in _learned.items():
        if replacement != MASK and len(secret) >= MIN_LENGTH:
            text = text.replace(secret, replacement)
    return text
