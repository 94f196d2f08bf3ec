"""The time and the cost of one call, beside other ways of running a snippet."""
