"""The guard: accept an action only if a backup controller can still keep the system safe after it."""
