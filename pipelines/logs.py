"""What of Beam's logging reaches the terminal."""

import logging
import os


def is_debugging() -> bool:
    return bool(os.environ.get("TURNMILL_DEBUG"))


def set_up_logging() -> None:
    """Show only Dataflow's warnings, such as a used-up quota.

    Call it before importing Beam, which otherwise sets up logging in its own way.
    """
    if is_debugging():
        logging.basicConfig(level=logging.INFO)
        return
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: "JOB_MESSAGE_WARNING" in str(record.msg))
    logging.basicConfig(handlers=[handler], format="%(message)s")
