from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats; no deadline, so that a busy machine fails nothing.
settings.register_profile(
    "gpuslice", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("gpuslice")
