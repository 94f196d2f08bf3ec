"""Every route of the application, with those that the OpenAPI document leaves out."""

from starlette.routing import WebSocketRoute


def routes_in(router):
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            yield from routes_in(included)
        elif isinstance(route, WebSocketRoute):
            yield "WS", route.path
        elif methods := getattr(route, "methods", None):
            yield from ((method, route.path) for method in methods)
        else:  # a folder of files
            yield "GET", f"{route.path}/"
