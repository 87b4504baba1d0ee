"""Refuses state that a later release has stored."""

from collections.abc import Callable


def check_version(
    opening: str, version: int, newest: int, error: Callable[[str], Exception] = ValueError
) -> None:
    """`opening` starts the message, as in "The stored window has"."""
    if version > newest:
        raise error(
            f"{opening} format version {version}, but this release reads up to {newest}. "
            "Upgrade tf-accum."
        )
