"""What of Beam's logging reaches the terminal."""

import logging
import os
import threading


def is_debugging() -> bool:
    return bool(os.environ.get("TURNMILL_DEBUG"))


def set_up_logging() -> None:
    """Keep Beam's log off the terminal. Call it before importing Beam, which would set up its own."""
    if is_debugging():
        logging.basicConfig(level=logging.INFO)
    else:
        logging.basicConfig(handlers=[logging.NullHandler()])
        threading.excepthook = _print_own_failures


def _print_own_failures(failure: threading.ExceptHookArgs) -> None:
    """Beam's threads fail too when their job does, and may outlive it. The job's error gives the cause."""
    if failure.thread and failure.thread.name.startswith("turnmill-"):
        threading.__excepthook__(failure)
