"""Mistakes that the user can correct."""

from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


def listing(items: Iterable[object], limit: int = 10) -> str:
    """Name the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def require_positive(**flags: float | None) -> None:
    """Refuse any of the flags that is set to a value not above zero."""
    for name, value in flags.items():
        if value is not None and not 0 < value < float("inf"):
            raise UserError(f"--{name.replace('_', '-')} must be above zero, not {value}.")
