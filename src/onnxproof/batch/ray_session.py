"""Joins the Ray cluster that the user names, or starts one that nothing outside this machine can see or hear."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from onnxproof.core.errors import MissingExtraError, OnnxproofError, first_line
from onnxproof.processes.limits import available_cores, available_memory

_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 80 * 2**20  # near Ray's minimum: models travel as files, and only short records as objects
# No statistics, and no upload of the working folder when started by `uv run`.
_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, this is Ray's switch on every system between loopback and the machine's outside address.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def require_ray() -> None:
    if find_spec("ray") is None:
        raise MissingExtraError.of("ray", "--ray")


@contextmanager
def ray_session(address: str, jobs: int | None) -> Iterator[None]:
    if address not in ("local", "auto"):
        _require_listening(address)
    os.environ.update(_ALWAYS | (_LOOPBACK_ONLY if address == "local" else {}))  # Ray reads them on import
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        try:
            if address == "local":
                _start_here(jobs, quiet)
            else:
                ray.init(address, **quiet)
        except Exception as error:  # Ray raises many classes, plain Exception among them
            advice = "Check the cluster, or drop --ray."
            raise OnnxproofError(f"Cannot use Ray at '{address}': {first_line(error).rstrip('.')}. {advice}") from error
        yield
    finally:
        ray.shutdown()


def _start_here(jobs: int | None, quiet: dict[str, Any]) -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and statistics off, Ray still starts the dashboard's process, which asks the cloud providers'
    # metadata addresses where it is. No option prevents that. If Ray renames the method, nothing starts.
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    try:
        ray.init(
            "local",
            num_cpus=jobs or available_cores(),
            resources={"TPU": 0},  # finding one leads to a metadata request too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _memory=available_memory(),
            **quiet,
        )
    finally:
        Node.start_api_server = start_api_server


def _require_listening(address: str) -> None:
    """Ray itself keeps trying for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port or address.startswith("http"):
        raise OnnxproofError(f"--ray is '{address}'. Give local, auto, HOST:PORT or ray://HOST:PORT.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        problem = f"No Ray cluster answers at {host}:{port} ({error.strerror or error})"
        raise OnnxproofError(f"{problem}. Check that, or use --ray local.") from error
