"""Removal of secrets and of oversized values from message text."""

import re

REDACTED = "***"
MAX_LINE_LENGTH = 2000  # A line of a message exceeds this only if it quotes an oversized value.

# Names of options whose values are secret, in obstore, s3fs and Dask's cluster classes.
SECRET_OPTION_NAME = re.compile(
    r"key|secret|token|password|credential|authorization|service_account|query|proxy", re.IGNORECASE
)
# Matches "user:password@" in a URL, also after a Path has collapsed "://" to ":/". A password
# can contain slashes; only digits after the colon are a port, not a password.
_URL_LOGIN = re.compile(r"(?<=:/)(/?)[^\s/:@]*:(?!\d+(?:[/?\s]|$))[^\s@]{1,512}@")
_URL_QUERY = re.compile(r"(:/[^\s?]{1,2048}\?)[^\s='\"]{1,64}=[^\s'\"]*")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*-----|\Z)", re.S)
# "secret_access_key:VALUE" is one YAML key, because no space follows the colon.
_SECRET_ASSIGNMENT = re.compile(
    r"((?:secret|password|token|(?:access|account|sas|api)_key(?:_id)?|(?<=')key)"
    r"(?:'?=|:(?! )|': '))[^\s']+",
    re.IGNORECASE,
)
_NESTED_OPTIONS = re.compile(r"('(?:storage_)?options': )[{\[].*[}\]]")


def sanitize_message(message: str) -> str:
    """Return `message` without secrets, and with each line cut to `MAX_LINE_LENGTH`."""
    lines = redact_secrets(message).split("\n")
    return "\n".join(truncate_text(line, MAX_LINE_LENGTH) for line in lines)


def redact_secrets(message: str) -> str:
    """Mask URL logins, URL queries, private keys and secret options that `message` quotes."""
    message = _PRIVATE_KEY.sub(REDACTED, message)
    message = _URL_LOGIN.sub(rf"\1{REDACTED}@", message)
    for pattern in _URL_QUERY, _NESTED_OPTIONS, _SECRET_ASSIGNMENT:
        message = pattern.sub(rf"\1{REDACTED}", message)
    return message


def truncate_text(text: str, max_length: int) -> str:
    """Drop the middle of `text` if it exceeds `max_length`.

    An error message starts with its cause and ends with its remedy, so both ends are kept.
    """
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} … {text[-max_length // 2 :]}"
