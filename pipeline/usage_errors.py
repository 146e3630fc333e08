"""Redacts usage errors. Typer quotes an invalid argument, which can contain credentials."""

from typing import Any

from typer._click.exceptions import UsageError
from typer.core import TyperGroup

from dimred_dask.redaction import sanitize_message


class RedactingGroup(TyperGroup):
    """A command group whose usage errors are redacted and truncated like the package's own."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            error.message = sanitize_message(error.message)
            raise
