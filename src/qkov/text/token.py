"""A type of its own for tokens, so that tables can tell them from other strings."""


class Token(str):
    """A token's text. Displays quote it, so that its spaces show."""

    __slots__ = ()
