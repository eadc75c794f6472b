"""An event loop whose clock skips to the next timer when nothing can run, for tests of code that waits."""

import asyncio
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now


def run(coroutine):
    """Run a coroutine that uses no threads, with the loop's clock starting at 0."""
    with asyncio.Runner(loop_factory=_VirtualTimeLoop) as runner:
        return runner.run(coroutine)


def now():
    """Return the running loop's time, without rounding errors."""
    return round(asyncio.get_running_loop().time(), 6)
