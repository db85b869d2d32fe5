"""Ctrl-C, a kill and a closed terminal each end a command by an exception, so that it cleans up on its way out."""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from onnxopt.errors import OnnxoptError

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RETRY_SECONDS = 0.01


class Terminated(BaseException):
    """A kill or a hangup. Unlike Ctrl-C, which tuning takes as the end of its search, it ends the whole command."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A block that a signal ends with KeyboardInterrupt. A signal that is ignored, as under nohup, stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[signal.Signals] = []
    usual_hook = sys.unraisablehook

    def stop(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        if _is_stopping():  # a closing terminal sends two hangups, and the second must not end the clean-up
            return
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    def try_again(lost: Any) -> None:
        """Python would print and drop an exception that is raised in a finalizer, and each import runs some."""
        if received and isinstance(lost.exc_value, KeyboardInterrupt | Terminated):
            retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [received[-1]])
            restore.callback(retry.cancel)  # the command may be done before then
            retry.start()
        else:
            usual_hook(lost)

    with contextlib.ExitStack() as restore:
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, signal.signal(number, stop))
        restore.callback(setattr, sys, "unraisablehook", usual_hook)
        sys.unraisablehook = try_again
        try:
            yield
        except OnnxoptError:  # tuning goes on after Ctrl-C, and what follows may fail for a reason of its own
            raise
        except (Terminated, Exception) as error:  # a native module that is interrupted as it loads raises ImportError
            if received:
                raise KeyboardInterrupt from error
            raise


def _is_stopping() -> bool:
    return isinstance(sys.exc_info()[1], KeyboardInterrupt | Terminated)
