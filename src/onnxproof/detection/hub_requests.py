"""Asking the Hub quietly, again if it is busy, and saying so while that takes long."""

import errno
import logging
import socket
import ssl
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import sleep
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from onnxproof.core.errors import first_line
from onnxproof.core.text import Progress

Answer = TypeVar("Answer")

TIMEOUT_SECONDS = 10
LOG_IN = "pass --token, set HF_TOKEN or run `hf auth login`"
_PAUSES = (1, 4)
_LONGEST_PAUSE = 60
_PATIENCE_SECONDS = 5.0
_TOO_MANY_REQUESTS = 429
_BUSY = (408, _TOO_MANY_REQUESTS, 500, *range(502, 600))
_NOT_UNDERSTOOD = (ValueError, TypeError, LookupError)
_NO_ROUTE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN)


def asked(request: Callable[[], Answer], progress: Progress) -> Answer:
    """The answer, after a few pauses if the Hub is busy. Raises the client's last error."""
    pauses = iter(_PAUSES)
    while True:
        try:
            with discreet(), announced_wait(progress, "Waiting for the Hub"):
                return request()
        except Exception as error:  # the network errors' classes change with the client's HTTP library
            pause = next(pauses, None)
            if pause is None or not is_busy(error) or (pause := max(pause, _asked_pause(error))) > _LONGEST_PAUSE:
                raise
            progress(f"Asking again in {pause} s, because {failure(error)}")
            sleep(pause)


def status_of(error: BaseException) -> int | None:
    answers = (each.response for each in _chain(error) if isinstance(each, errors.HfHubHTTPError))
    return next((int(answer.status_code) for answer in answers), None)


def is_busy(error: BaseException) -> bool:
    """Whether the Hub seems to be there, and may answer another time."""
    if status := status_of(error):
        return status in _BUSY
    for each in _chain(error):
        if isinstance(each, (*_NOT_UNDERSTOOD, socket.gaierror, ssl.SSLError, errors.OfflineModeIsEnabled)):
            return False
        if isinstance(each, OSError) and each.errno in _NO_ROUTE:
            return False
    return not isinstance(error, errors.LocalTokenNotFoundError)


def failure(error: BaseException) -> str:
    """What went wrong, as a clause."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if (status := status_of(error)) == _TOO_MANY_REQUESTS:
        return f"the Hub has had too many requests from here (HTTP {status})"
    if status:
        return f"the Hub answered with HTTP {status}"
    return f"the Hub did not answer ({first_line(error.__cause__ or error, 100).rstrip('.')})"


def remedy(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "Unset it"
    if status_of(error) == _TOO_MANY_REQUESTS:
        return f"Wait {f'{pause} s' if (pause := _asked_pause(error)) else 'a few minutes'}, or log in ({LOG_IN})"
    return "Run again later" if status_of(error) else "Check the connection, and run again"


def _asked_pause(error: BaseException) -> int:
    for headers in (each.response.headers for each in _chain(error) if isinstance(each, errors.HfHubHTTPError)):
        if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
            return int(limit.reset_in_seconds)
        if (seconds := headers.get("Retry-After", "")).isdecimal():
            return int(seconds)
    return 0


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def announced_wait(progress: Progress, activity: str) -> Iterator[Callable[[], None]]:
    """Tells `progress` of each long silence. The block gets a function with which to say that something arrived."""
    ended, arrived = threading.Event(), threading.Event()

    def watch() -> None:
        while not ended.wait(_PATIENCE_SECONDS):
            if not arrived.is_set():
                progress(activity)
            arrived.clear()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield arrived.set
    finally:
        ended.set()
        watcher.join()


@contextmanager
def discreet() -> Iterator[None]:
    """No telemetry, warnings or log lines from the Hub client; a caller's own settings come back afterwards."""
    logger = logging.getLogger("huggingface_hub")
    level, telemetry_disabled = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
    if logger.getEffectiveLevel() >= logging.WARNING:
        logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry_disabled
