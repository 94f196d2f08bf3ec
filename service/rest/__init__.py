"""The REST interface.

app           puts it together, and has `/healthz` and `/skills`
gate          admits a request; `permissions` says what each route needs
express       takes the busiest routes past the framework
exchange      reading a body and writing a reply

The rest are routes:
runs, stream, fusion    code: by POST, over a WebSocket, and as SandboxFusion takes it
workspaces, snapshots   what is kept between runs
sparql, ontology        asking the graph, and editing it
operations, tokens      status, metrics and checks; principals
mcp, console            the way to the packages of those names
"""
