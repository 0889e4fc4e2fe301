"""Keeping the credentials among storage options out of messages and pickles."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.uris import without_credentials

Options = Mapping[str, str] | None
_CLOUD_VARIABLES = (
    "ALIBABA_CLOUD_", "AWS_", "AZURE_", "GOOGLE_", "HF_", "HUGGINGFACE_", "OSS_", "TENCENTCLOUD_",
    "VOLCENGINE_",
)  # fmt: skip
_SECRET_VARIABLE = re.compile(
    r"(.+_)?((ACCESS|ACCOUNT|API|SECRET)_KEY|SECRET|TOKEN)(_ID)?|IDENTITY_HEADER", re.IGNORECASE
)
"""The names of secret variables that lack those prefixes, as another store's or a catalog's do."""
_PUBLIC_NAME = re.compile(
    r"(\w+_)?(endpoint(_url)?|region|allow_http|account_name|timeout|server_side_encryption"
    r"|sse_kms_key_id)",
    re.I,
)
_SECRET_NAME = re.compile(
    r"key|secret|token|password|credential|signature|sas|auth|service_acc|cookie|identity_header"
)
_SCHEME = re.compile(r"^(bearer|basic) +", re.IGNORECASE)
_SWITCH_NAME = re.compile(r"(^|[_ ])(disable|enable|skip|use)_")
_SWITCH_VALUES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
_SHORTEST_INSIDE_WORDS = 8
"""The shortest secret that is hidden even inside a word. "test" is hidden only as a whole word."""


def checked_options(options: object, name: str = "storage_options") -> dict[str, str]:
    """Validate and copy storage options. Errors quote no value, as any may be a secret."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise InvalidArgumentError(
            f'{name} is a {type(options).__name__}; pass a dict, such as {{"region": "us-east-1"}}.'
        )
    for key, value in options.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArgumentError(
                f"{name} has the key {key!r} with a value of type {type(value).__name__}; Lance "
                'takes only text, as in {"timeout": "30s", "allow_http": "true"}.'
            )
    return dict(options)


def redacted(text: str, options: Options) -> str:
    """`text` without the credentials in `options`, in the environment or in any URL."""
    settings = [*(options or {}).items(), *filter(_may_be_a_credential, os.environ.items())]
    # A server can quote a header's token without the word before it.
    hidden = {_SCHEME.sub("", value) for name, value in settings if _is_secret(name, value)} - {""}
    text = without_credentials(text)
    for secret in sorted(hidden, key=len, reverse=True):
        pattern = f"{re.escape(secret)}|{re.escape(quote(secret, safe=''))}"
        if len(secret) < _SHORTEST_INSIDE_WORDS:
            pattern = rf"(?<![^\W_])(?:{pattern})(?![^\W_])"
        text = re.sub(pattern, "***", text)
    return text


def public_options(options: Options) -> dict[str, str]:
    """Return the options that say where a store is and how it is written. Others may be secret."""
    return {
        key: without_credentials(value)
        for key, value in (options or {}).items()
        if value.lower() in ("true", "false") or _PUBLIC_NAME.fullmatch(key)
    }


def _may_be_a_credential(variable: tuple[str, str]) -> bool:
    name, value = variable
    is_long = len(value) >= _SHORTEST_INSIDE_WORDS  # any program may have set this one
    return name.startswith(_CLOUD_VARIABLES) or bool(is_long and _SECRET_VARIABLE.fullmatch(name))


def _is_secret(name: str, value: str) -> bool:
    is_switch = _SWITCH_NAME.search(name.lower()) or value.lower() in _SWITCH_VALUES
    return bool(_SECRET_NAME.search(name.lower()) and not is_switch)
