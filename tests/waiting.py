import time


def wait_for(condition, seconds=60):
    """For what happens in another thread or process. The limit only ends a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
