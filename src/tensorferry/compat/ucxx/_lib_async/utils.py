"""``ucxx._lib_async.utils``, which ucxx's benchmarks import."""

import asyncio


def get_event_loop() -> asyncio.AbstractEventLoop:
    """The running loop, or else a new one."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.new_event_loop()
