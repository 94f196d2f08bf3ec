"""One SPARQL file for each question that the service or an engineer asks. Data only."""
