"""The checks that `scripts/gpu_check.py` runs. Each takes `tiny`, and may return figures for its targets."""

import time

# Before JAX is imported, which is part of a start.
STARTED = time.monotonic()
