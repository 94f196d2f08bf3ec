"""What a query's asker may not see."""

from pyoxigraph import NamedNode, Quad, Store

from .terms import term


def hide_private(store: Store, viewer: str | None) -> list[Quad]:
    """Remove, and return, the setup code that the principal with this IRI does not own.

    With no `viewer`, nothing is hidden.
    """
    if viewer is None:
        return []
    hidden = []
    for quad in list(store.quads_for_pattern(None, term(":setup"), None)):
        owners = store.quads_for_pattern(quad.subject, term(":owner"), NamedNode(viewer))
        if next(owners, None) is None:
            hidden.append(quad)
            store.remove(quad)
    return hidden
