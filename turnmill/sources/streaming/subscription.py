"""Pulling a Pub/Sub subscription into an inbox.

Beam's local reader acknowledges before it processes, so a crash there would lose messages.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from turnmill.core.errors import TurnmillError, UsageError, disk_error
from turnmill.sources.streaming.inbox import Inbox

# The most that one pull returns. Their ids stay below the 512 kB of one acknowledgement.
_MESSAGES_A_PULL = 1000
# What a cancelled pull had leased comes again only after its deadline, so pulls are rarely cut short.
_PULL_SECONDS = 90
_ACKNOWLEDGE_SECONDS = 10
_LONGEST_PAUSE = 30.0
_FULL_PAUSE = 0.25
# A pull that times out may have hung, so it is weak evidence of silence.
_TIMED_OUT_COUNTS_AS = 10.0


def require_pubsub() -> Any:
    try:
        from google.cloud import pubsub_v1  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(
            "A pubsub source needs Turnmill's gcp extra. In the checkout, run: pip install '.[gcp]'"
        ) from None
    return pubsub_v1


@contextmanager
def pulling(name: str, inbox: Inbox, warn: Callable[[str], None]) -> Iterator["Subscription"]:
    subscription = Subscription(name, inbox, warn)
    thread = threading.Thread(target=subscription.pull, name="turnmill-pull", daemon=True)
    try:
        thread.start()
        yield subscription
    finally:
        subscription.close()
        if thread.is_alive():
            thread.join()


class Subscription:
    def __init__(self, name: str, inbox: Inbox, warn: Callable[[str], None]) -> None:
        self._name, self._inbox, self._warn = name, inbox, warn
        pubsub = require_pubsub()
        from google.auth.exceptions import GoogleAuthError

        try:
            self._client = pubsub.SubscriberClient()
        except GoogleAuthError as error:
            raise TurnmillError(
                f"There are no Google credentials for {name}. Run `gcloud auth application-default login`."
            ) from error
        self._closing = threading.Event()
        self._storing = threading.Lock()
        self._failure: Exception | None = None

    def check(self) -> None:
        """Raise what has ended the pulling, if anything has."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        with self._storing:
            self._client.close()

    def pull(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause or _FULL_PAUSE * self._inbox.awaits_landing):
            try:
                if not self._inbox.awaits_landing:
                    self._pull_once()
                pause = 0.0
            except Exception as error:
                if self._closing.is_set():
                    return
                if (problem := self._transient_problem(error)) is None:
                    return
                if not pause:
                    self._warn(f"{problem} Trying again. The messages wait in the subscription.")
                pause = min(2 * pause or 0.5, _LONGEST_PAUSE)

    def _pull_once(self) -> None:
        from google.api_core.exceptions import DeadlineExceeded, GoogleAPICallError

        start = time.monotonic()
        try:
            received = self._client.pull(
                subscription=self._name, max_messages=_MESSAGES_A_PULL, retry=None, timeout=_PULL_SECONDS
            ).received_messages
            seconds = time.monotonic() - start
        except DeadlineExceeded:
            received, seconds = [], min(time.monotonic() - start, _TIMED_OUT_COUNTS_AS)
        with self._storing:
            if self._closing.is_set():
                return
            published = [each.message.publish_time.timestamp() for each in received]
            self._inbox.receive([each.message.data for each in received], seconds, published)
            if not received:
                return
            # The messages then come again, which does no harm.
            with suppress(GoogleAPICallError):
                self._client.acknowledge(
                    subscription=self._name,
                    ack_ids=[each.ack_id for each in received],
                    retry=None,
                    timeout=_ACKNOWLEDGE_SECONDS,
                )

    def _transient_problem(self, error: Exception) -> str | None:
        """What to say of a failure that may pass. Any other is kept for `check`."""
        from google.api_core import exceptions

        match error:
            case exceptions.NotFound():
                self._failure = UsageError(
                    f"There is no subscription {self._name}. Create it, or correct the name."
                )
            case exceptions.PermissionDenied() | exceptions.Unauthenticated():
                self._failure = TurnmillError(
                    f"Access to {self._name} was denied. Run `gcloud auth application-default login`, "
                    "or give the account Pub/Sub Subscriber there."
                )
            case exceptions.FailedPrecondition() | exceptions.InvalidArgument():
                self._failure = TurnmillError(f"{self._name} cannot be pulled: {error.message}")
            case exceptions.GoogleAPICallError():
                return f"{self._name} could not be reached: {error.message}."
            case OSError():
                return str(disk_error(error))
            case TurnmillError():
                return str(error)
            case _:
                self._failure = error
        return None
