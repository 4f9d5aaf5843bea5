"""Settings under which a property test tries the same examples in each run."""

from hypothesis import HealthCheck, settings

SEEDED = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
