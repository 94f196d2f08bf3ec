"""The service as it is used: agents, batches, teams, clusters, the command line, idling."""
