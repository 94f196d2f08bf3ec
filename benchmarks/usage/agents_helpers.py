"""The operator's helpers whose round trip `agents` times."""


def echo(value: object) -> object:
    """Return the argument."""
    return value


async def echo_later(value: object) -> object:
    """Return the argument, as a coroutine."""
    return value
