"""The program that a child runs: hold one object, and apply the functions that the parent sends to it."""

import gc
import os
import pickle
import queue
import socket
import sys
import threading
import traceback
from typing import IO, Any

from onnxproof.core.text import protect_streams
from onnxproof.processes.messages import UNREADABLE_REQUEST, Reply, portable, send


def serve(requests: IO[bytes], replies: IO[bytes], held: Any = None) -> None:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    while True:
        action, function, arguments = inbox.get()
        try:
            value = None
            if action == "hold":
                gc.disable()
                held = function(*arguments)
                # Nearly all that exists now lives as long as the process, and scanning it again costs seconds.
                gc.freeze()
                gc.set_threshold(50_000, 20, 100)
                gc.enable()
            elif action == "fork":
                value = _fork(held, arguments[0], inherited=(requests, replies))
            elif action == "wait":
                value = os.waitstatus_to_exitcode(os.waitpid(arguments[0], 0)[1])
            else:
                value = function(held, *arguments)
            send(replies, Reply(value))
        except Exception as error:
            send(replies, Reply(error=portable(error)))


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[Any]") -> None:
    """Queue the requests, and end the process when the parent closes the pipe."""
    try:
        while True:
            inbox.put(pickle.load(requests))
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(UNREADABLE_REQUEST)


def _fork(held: Any, dock_descriptor: int, inherited: tuple[IO[bytes], ...]) -> int:
    with socket.socket(fileno=os.dup(dock_descriptor)) as dock:
        request_end, reply_end = socket.recv_fds(dock, 1, 2)[1]
    pid = os.fork()
    if pid == 0:
        try:
            for pipe in inherited:
                os.close(pipe.fileno())
            serve(os.fdopen(request_end, "rb"), os.fdopen(reply_end, "wb"), held)
        finally:
            os._exit(1)
    os.close(request_end)
    os.close(reply_end)
    return pid


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a library prints or asks must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    protect_streams()
    sys.path[:] = pickle.load(requests)
    serve(requests, replies)


if __name__ == "__main__":
    main()
