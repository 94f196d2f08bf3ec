"""Terms, values, the store and the named queries: what every other folder of `kg` builds on."""
