"""Settings for the tests that Hypothesis gives inputs to."""

from hypothesis import HealthCheck, settings

# The same inputs in every session, and no failure because the machine was slow.
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
