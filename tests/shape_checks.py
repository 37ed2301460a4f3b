"""A type checker for jaxtyping's import hook that looks at tensor shapes alone.

Checking other types too would pre-empt the errors that qkov itself gives for bad input.
"""

import inspect
from functools import wraps

from jaxtyping import AbstractArray


def shapes_only(function):
    if inspect.isclass(function):
        return function
    signature = inspect.signature(function)

    def check(name, annotation, value):
        is_shape = inspect.isclass(annotation) and issubclass(annotation, AbstractArray)
        if is_shape and not isinstance(value, annotation):
            raise TypeError(f"{name} is not {annotation}")

    @wraps(function)
    def checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            check(name, signature.parameters[name].annotation, value)
        result = function(*args, **kwargs)
        check("the result", signature.return_annotation, result)
        return result

    return checked
