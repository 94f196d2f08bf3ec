"""Each rung other than the forkserver, beside its bare engine."""
