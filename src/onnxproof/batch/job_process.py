"""The program of one job: the `onnxproof` command, which stops when its supervisor is gone, however that ends."""

import os
import runpy
import signal
import threading
import time

GRACE_SECONDS = 5


def _stop_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(128 + signal.SIGTERM)


def main() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_stop_with_supervisor, args=(lifeline,), daemon=True).start()
    runpy.run_module("onnxproof", run_name="__main__")


if __name__ == "__main__":
    main()
