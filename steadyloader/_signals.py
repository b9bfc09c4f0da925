"""Keeps an exception from a signal handler, such as Ctrl-C's, from being lost in our code.

Python runs a handler wherever the main thread happens to be. In a finalizer or a fork hook, it
prints the handler's exception and goes on, so the script would neither stop nor save a checkpoint.
"""

import _thread
import contextlib
import ctypes
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType

from steadyloader._errors import INTERRUPT_MARK, is_interrupt

_Handler = Callable[[int, FrameType | None], object]
DELAY = 0.02  # seconds, for the main thread to leave the finalizer in which it was interrupted


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def raise_later(error: BaseException) -> None:
    """From a finalizer, have the main thread raise an interrupt soon. Raise other errors now."""
    if not (_is_main_thread() and is_interrupt(error)) or sys.is_finalizing():
        raise error
    vars(error)[INTERRUPT_MARK] = True  # Its next traceback will not show the signal handler.
    # PyThreadState_SetAsyncExc takes only a class, so make a class whose call returns `error`.
    carrier = type(type(error).__name__, (type(error),), {"__new__": lambda _: error})
    main = ctypes.c_ulong(threading.get_ident())

    def deliver() -> None:
        time.sleep(DELAY)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(carrier))

    _thread.start_new_thread(deliver, ())  # `threading` needs locks that we may be holding.


def finalize(owner: object, function: Callable[..., object], *args: object) -> weakref.finalize:
    """`weakref.finalize` for a function that takes long enough for a signal to arrive in it."""
    is_alive = weakref.ref(owner)

    def guarded() -> None:
        try:
            function(*args)
        except BaseException as error:
            if is_alive() is not None:  # This is an explicit call, whose caller gets the error.
                raise
            raise_later(error)

    return weakref.finalize(owner, guarded)


def when_dropped(function: Callable[..., object], *args: object) -> object:
    """Return an object that calls `function` when nothing refers to it any more.

    Use it in place of `__del__`. A signal that came while the object was being freed would be
    handled on entering `__del__`, before any `try`, and be lost. A generator, however, resumes
    inside its `try`.
    """
    next(waiting := _call_when_closed(function, args))
    return waiting


def _call_when_closed(
    function: Callable[..., object], args: tuple[object, ...]
) -> Generator[None, None, None]:
    try:
        try:
            yield
        except GeneratorExit:
            function(*args)
    except BaseException as error:
        raise_later(error)


class KeepsInterrupts:
    """Within `iter()` and `next()`, re-raises interrupts that any library's finalizer swallows."""

    def __enter__(self) -> None:
        self._hook = sys.unraisablehook
        if _is_main_thread():
            sys.unraisablehook = self._on_unraisable

    def __exit__(self, *_: object) -> None:
        if sys.unraisablehook == self._on_unraisable:
            sys.unraisablehook = self._hook

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        error = unraisable.exc_value
        if error is not None and _is_main_thread() and is_interrupt(error):
            raise_later(error)
        else:
            self._hook(unraisable)


@contextlib.contextmanager
def postponed() -> Iterator[Callable[[], None]]:
    """Delay Python's signal handlers until the block ends.

    An exception in a fork hook would leave a lock held for good, such as that of `logging`. A child
    that is forked in the block must call the yielded function to get the handlers back.
    """
    arrived: list[int] = []
    numbers = signal.valid_signals() if _is_main_thread() else ()
    handlers: dict[int, _Handler] = {n: h for n in numbers if callable(h := signal.getsignal(n))}

    def restore() -> None:
        for number, handler in handlers.items():
            _set_python_handler(number, handler)

    try:
        for number in handlers:
            _set_python_handler(number, lambda number, _: arrived.append(number))
        yield restore
    finally:
        restore()
        for number in arrived:
            handlers[number](number, sys._getframe())


def _set_python_handler(number: int, handler: _Handler) -> None:
    """Replace only the Python handler. Keep the flags, and any C handler such as faulthandler's."""
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    sigaction(number, None, action)
    signal.signal(number, handler)
    sigaction(number, action, None)
