"""The service's side of users' SPARQL: it keeps a `query_worker` current, and asks it."""
