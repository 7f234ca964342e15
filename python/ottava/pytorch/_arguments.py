"""Checks of the arguments that several modules share."""

from collections.abc import Collection


def refuse(**arguments: object) -> None:
    """Raises for any of Transformer Engine's `arguments` that is set, since ottava would not follow it."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"ottava does not support {name}; leave it at its default")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} is {size}; use at least 1")
