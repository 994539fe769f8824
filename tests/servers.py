"""Real servers on the loopback interface, behind a valve that makes them slow, hung or down."""

import logging
import os
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

from werkzeug.serving import make_server
from werkzeug.wrappers import Response


class Valve:
    """A WSGI app in front of another. `requests` has the method and path of each."""

    def __init__(self, app):
        self._app, self._next_byte, self._turn = app, 0.0, threading.Lock()
        self.requests = []
        self.refuses = lambda method, path: False
        self.delay = 0.0
        self.bytes_per_second = None
        self.is_open = threading.Event()
        self.is_open.set()

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        self.is_open.wait()
        time.sleep(self.delay)
        if self.refuses(*request):
            return Response(status=503)(environ, start_response)
        return self._throttled(self._app(environ, start_response))

    def _throttled(self, blocks):
        for block in blocks:
            for start in range(0, len(block), 1 << 14):
                piece = block[start : start + (1 << 14)]
                if pace := self.bytes_per_second:
                    with self._turn:  # all connections share it
                        now = time.monotonic()
                        due = self._next_byte = max(self._next_byte, now) + len(piece) / pace
                    time.sleep(due - now)
                yield piece


@contextmanager
def serving(app):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    valve = Valve(app)
    server = make_server("127.0.0.1", 0, valve, threaded=True)
    valve.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield valve
    finally:
        valve.is_open.set()
        server.shutdown()


@contextmanager
def s3():
    """moto's, with the bucket functrain-test. `options` are for s3fs."""
    import fsspec
    from moto.moto_server.werkzeug_app import create_backend_app

    with serving(create_backend_app("s3")) as valve:
        valve.options = {
            "key": "dummy",
            "secret": "dummy-secret",
            "endpoint_url": valve.url,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        valve.client = fsspec.filesystem("s3", **valve.options)
        valve.client.call_s3("create_bucket", Bucket="functrain-test")
        yield valve


@contextmanager
def mlflow(folder):
    """MLflow's own, on SQLite. A process can have only one."""
    from mlflow import server, set_tracking_uri

    settings = {
        server.BACKEND_STORE_URI_ENV_VAR: f"sqlite:///{folder}/mlflow.db",
        server.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        server.ARTIFACTS_DESTINATION_ENV_VAR: f"{folder}/artifacts",
        server.SERVE_ARTIFACTS_ENV_VAR: "true",
    }
    with mock.patch.dict(os.environ, settings), serving(server.app) as valve:
        try:
            yield valve
        finally:
            set_tracking_uri(None)  # which the server has set to its own store


def stay_on_this_machine():
    """For a process of its own: it dies rather than look up or reach any other host."""

    def check(event, arguments):
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            host = arguments[0] if event == "socket.getaddrinfo" else None
        if host not in (None, "127.0.0.1"):
            os.write(2, f"a client tried to reach {host}\n".encode())
            os._exit(99)

    sys.addaudithook(check)
