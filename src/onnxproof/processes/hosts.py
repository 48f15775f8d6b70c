"""The parent's side: an object that lives somewhere, and work that is sent to it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Generic, Self, TypeVar

from onnxproof.core.text import printable_lines
from onnxproof.processes.inherited import inheriting
from onnxproof.processes.limits import Allowance, Effort, user_time_limit, watchdog
from onnxproof.processes.messages import ChildDiedError, LimitError, Reply, StoppedError, exit_error, portable, send

Held = TypeVar("Held")
Result = TypeVar("Result")
Work = Callable[..., Result]

show_child_output: ContextVar[bool] = ContextVar("show_child_output", default=False)
_waiting: ContextVar["Child[Any] | None"] = ContextVar("waiting", default=None)

# Elsewhere a process that has loaded the numeric libraries cannot be forked safely.
_CAN_FORK = sys.platform == "linux"
_CHILD_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Idle threads that spin would take a core from the process that works beside them.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # Huge pages, and freed memory kept for the next tensor: page faults are otherwise a third of all time.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}" for setting in ("hugetlb=1", "mmap_threshold=33554432", "trim_threshold=134217728")
    ),
}


class Host(ABC, Generic[Held]):
    """Holds one object. Submitted work is done in order."""

    @abstractmethod
    def submit(self, function: Work[Result], *arguments: object, effort: Effort | None = None) -> Future[Result]:
        """Start `function(held, *arguments)`. Its time limit follows from `effort`, or from the size of the host."""

    @abstractmethod
    def clone(self) -> "Host[Held]":
        """Another host of the same object, which works beside this one where it can."""

    @abstractmethod
    def close(self) -> None:
        """Stop at once, whatever is running."""

    def call(self, function: Work[Result], *arguments: object, effort: Effort | None = None) -> Result:
        """Do the work and wait for it. It goes before submitted work that has not begun."""
        return self.submit(function, *arguments, effort=effort).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ThisProcess(Host[Held]):
    """Holds a caller's own model, which may not survive pickling. Work is done as it is submitted, with no limits."""

    def __init__(self, held: Held) -> None:
        self._held = held

    def submit(self, function: Work[Result], *arguments: object, effort: Effort | None = None) -> Future[Result]:
        future: Future[Result] = Future()
        try:
            future.set_result(function(self._held, *arguments))
        except Exception as error:
            future.set_exception(portable(error))
        return future

    def clone(self) -> Host[Held]:
        return self

    def close(self) -> None:
        """There is no process to stop."""


class _Piped(Host[Held]):
    """A process at the other end of two pipes."""

    def __init__(self, pid: int, requests: IO[bytes], replies: IO[bytes], usual: Allowance) -> None:
        self._pid, self._requests, self._replies, self._usual = pid, requests, replies, usual
        self._queue = ThreadPoolExecutor(1)
        self._backlog: deque[tuple[Future[Any], object, tuple[object, ...], Allowance]] = deque()
        self._failure: Exception | None = None

    @abstractmethod
    def _kill(self) -> None: ...

    @abstractmethod
    def _exit_code(self) -> int: ...

    @abstractmethod
    def _last_words(self) -> str: ...

    def submit(self, function: Work[Result], *arguments: object, effort: Effort | None = None) -> Future[Result]:
        return self._enqueue(function, arguments, effort, first=False)

    def call(self, function: Work[Result], *arguments: object, effort: Effort | None = None) -> Result:
        return self._enqueue(function, arguments, effort, first=True).result()

    def _enqueue(self, work: Work[Result], values: Any, effort: Effort | None, first: bool) -> Future[Result]:
        future: Future[Result] = Future()
        # Another thread does not see the user's limit, so the host remembers the one under which it was made.
        allowance = replace(self._usual, seconds=user_time_limit.get() or self._usual.seconds, effort=effort)
        (self._backlog.appendleft if first else self._backlog.append)((future, work, values, allowance))
        self._queue.submit(self._do_next)
        return future

    def _do_next(self) -> None:
        future, function, arguments, allowance = self._backlog.popleft()
        try:
            future.set_result(self._exchange("call", function, arguments, allowance))
        except BaseException as error:
            future.set_exception(error)

    def close(self) -> None:
        if self._requests.closed:
            return
        self._failure = ChildDiedError("the process was stopped")
        self._kill()
        self._queue.shutdown(cancel_futures=True)
        for future, *_ in self._backlog:
            future.cancel()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()

    def _stop(self, error: LimitError) -> None:
        self._failure = self._failure or error
        self._kill()

    def _exchange(self, action: str, function: object, arguments: tuple[object, ...], allowance: Allowance) -> Any:
        if self._failure is not None:
            raise self._failure
        try:
            with watchdog(self._pid, allowance, self._stop):
                send(self._requests, (action, function, arguments))
                reply: Reply = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._failure = self._failure or exit_error(self._exit_code(), self._last_words())
            raise self._failure from None
        if reply.error is None:
            return reply.value
        if action == "hold":
            self._failure = reply.error
        raise reply.error


class Child(_Piped[Held]):
    """A new interpreter that holds `factory(*arguments)`. It never imports the caller's script.

    `effort` is that of the factory. Its `weight_bytes` count for every later step too.
    """

    def __init__(self, factory: Work[Held], *arguments: object, effort: Effort | None = None) -> None:
        self._log = None if show_child_output.get() else tempfile.TemporaryFile()  # noqa: SIM115
        self._dock, far_dock = socket.socketpair()
        self._far_dock = far_dock.fileno()
        self._lifeline, far_lifeline = socket.socketpair()
        package_parent = str(Path(__file__).parents[2])
        start = f"import sys; sys.path.append({package_parent!r}); from {__package__}.child import main; main()"
        with far_dock, far_lifeline:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log or subprocess.PIPE,
                env=os.environ | _CHILD_ENVIRONMENT,
                pass_fds=[self._far_dock, far_lifeline.fileno()] if _CAN_FORK else [],
                start_new_session=True,  # Ctrl-C reaches only the parent, which then stops the whole group
            )
            _kill_group_on_close(far_lifeline, self._process.pid)
        self._relay = threading.Thread(target=_show, args=(self._process.stderr,), daemon=True)
        if self._process.stderr:
            self._relay.start()
        assert self._process.stdin and self._process.stdout
        super().__init__(self._process.pid, self._process.stdin, self._process.stdout, Allowance())
        send(self._requests, sys.path)
        self._hold(factory, arguments, effort)

    def _hold(self, factory: Work[Held], arguments: tuple[object, ...], effort: Effort | None) -> None:
        self._again = partial(Child[Held], factory, *arguments, effort=effort)
        self._usual = Allowance(user_time_limit.get(), effort, effort.weight_bytes if effort else 0)
        self._queue.submit(self._exchange, "hold", inheriting(factory), arguments, self._usual)

    def clone(self) -> Host[Held]:
        """A fork shares the imports and the weights. The held object must not have started a thread pool."""
        if not _CAN_FORK:
            return self._again()
        return self._queue.submit(self._fork).result()

    def close(self) -> None:
        super().close()
        self._process.wait()
        self._dock.close()
        self._lifeline.close()
        if self._log:
            self._log.close()
        else:
            self._relay.join(1)  # a process that left the child's group may still hold the pipe

    def _fork(self) -> "_Fork[Held]":
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        pipes = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        try:
            with suppress(OSError):  # a child that has died says why in the exchange
                socket.send_fds(self._dock, [b"f"], [their_requests, their_replies])
            return _Fork(self, self._exchange("fork", None, (self._far_dock,), Allowance()), *pipes)
        except BaseException:
            for pipe in pipes:
                pipe.close()
            raise
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def _wait_for(self, pid: int) -> int:
        try:
            return int(self._queue.submit(self._exchange, "wait", None, (pid,), Allowance()).result())
        except (StoppedError, RuntimeError):
            return -signal.SIGKILL

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._process.kill()

    def _exit_code(self) -> int:
        return self._process.wait()

    def _last_words(self) -> str:
        if self._log is None or self._log.closed:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4000))
        return self._log.read().decode(errors="replace")


def _show(messages: IO[bytes]) -> None:
    """They quote names from the model's files, which may hold a terminal's escapes."""
    with messages:
        for line in messages:
            print(printable_lines(line.decode(errors="replace")), end="", file=sys.stderr, flush=True)


def _kill_group_on_close(end: socket.socket, group: int) -> None:
    """Have Linux kill a process group when the socket's other end closes, as it does however this process ends.

    That needs no help from the child, which may be stuck with the GIL held. It reaches forks too, and unlike
    PR_SET_PDEATHSIG it does not fire when only the thread that started the child ends.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def head_start(module: str) -> Iterator[None]:
    """Start a child now and let it import `module`, for `child_with_head_start` to take over."""
    with Child(import_module, module, effort=Effort(slow=True)) as child:
        _waiting.set(child)
        try:
            yield
        finally:
            _waiting.set(None)


def drop_head_start() -> None:
    """Stop the waiting child, whose imports have turned out to be the wrong ones."""
    if child := _waiting.get():
        _waiting.set(None)
        child.close()


def child_with_head_start(factory: Work[Held], *arguments: object, effort: Effort | None = None) -> Child[Held]:
    """The child that `head_start` left waiting, or else a new one."""
    child = _waiting.get()
    if child is None:
        return Child(factory, *arguments, effort=effort)
    _waiting.set(None)
    child._hold(factory, arguments, effort)
    return child


class _Fork(_Piped[Held]):
    """A forked copy of a child, which can die without it."""

    def __init__(self, parent: Child[Held], pid: int, requests: IO[bytes], replies: IO[bytes]) -> None:
        super().__init__(pid, requests, replies, parent._usual)
        self._parent = parent
        self._code: int | None = None

    def clone(self) -> Host[Held]:
        return self._parent.clone()

    def close(self) -> None:
        super().close()
        self._exit_code()

    def _kill(self) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _exit_code(self) -> int:
        if self._code is None:
            self._code = self._parent._wait_for(self._pid)
        return self._code

    def _last_words(self) -> str:
        return self._parent._last_words()
