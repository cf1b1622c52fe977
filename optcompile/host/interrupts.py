"""Hold Ctrl-C back while the loop's state is in flight."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

try:  # the public module wraps this one, and takes longer over a handler than a small step takes
    import _signal as signal  # type: ignore[import-not-found]
except ImportError:
    import signal  # type: ignore[no-redef]


class _Holder:
    """A signal handler that keeps what it receives for the handler that it replaces."""

    holding = True
    received: tuple[int, Any] | None = None

    def __init__(self, once: bool) -> None:
        self.once = once

    def __enter__(self) -> None:
        self.handler = _handler()
        if callable(self.handler):
            signal.signal(signal.SIGINT, self)

    def __exit__(self, kind: Any, *_: Any) -> None:
        if callable(self.handler):
            signal.signal(signal.SIGINT, self.handler)
            if kind is None:
                self.release()

    def __call__(self, number: int, frame: Any) -> None:
        if self.holding and not (self.once and self.received):
            self.received = number, frame
        else:
            self.handler(number, frame)

    def release(self) -> None:
        self.holding = False
        received, self.received = self.received, None
        if received:
            self.handler(*received)


def _handler() -> Any:
    """What Ctrl-C calls, if it can reach this thread."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def deferring_interrupts(once: bool = False) -> contextlib.AbstractContextManager[None]:
    """Deliver a Ctrl-C only at the end of this block, within which work would be lost.

    With `once`, a second Ctrl-C gets through.
    """
    return _Holder(once)


def stop_deferring() -> None:
    """End the enclosing `deferring_interrupts(once=True)`, if there is one, ahead of its block."""
    if isinstance(holder := _handler(), _Holder) and holder.once:
        holder.release()


@contextlib.contextmanager
def allowing_interrupts() -> Iterator[None]:
    """Within `deferring_interrupts`, a block that may wait for long and that catches what Ctrl-C raises."""
    holder = _handler()
    if not isinstance(holder, _Holder):
        yield
        return
    try:
        holder.release()
        yield
    finally:
        holder.holding = True
