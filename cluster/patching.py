"""For libraries that have no setting for what we need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Give a module or class other attributes within the block. One that it does not have is an error."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
