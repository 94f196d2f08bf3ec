"""The operator's helpers whose round trip `agents` times."""


def echo(value: object) -> object:
    return value


async def echo_later(value: object) -> object:
    return value
