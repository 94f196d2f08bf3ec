"""The proxy through which guests reach the destinations that their policy grants.

It runs beside the rungs, in a thread of its own, and decides nothing: it asks a `Gatekeeper`.
Start at `proxy.Proxy`. Each line below imports only from the lines above it.

    origins, addresses, client_hello, masking   pure functions
    access                                      what the proxy and its gatekeeper say to each other
    streams                                     one TCP connection
    dialling                                    resolving, checking and connecting
    messages                                    the HTTP that the proxy writes
    transfer                                    carrying a request or a tunnel that is granted
    connection                                  reading, judging and refusing a request
    cell_port                                   one cell's listener, and its limits
    proxy
    trial                                       the probe
"""
