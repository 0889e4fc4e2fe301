"""A proxy on loopback for the `s3` fixture, which applies a commit after its client gave up."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from s3_server import HOST


class LateStore(ThreadingHTTPServer):
    def __init__(self, s3):
        super().__init__((HOST, 0), _Handler)
        self.s3, self.held = s3, []
        self.on_manifest = None
        """If set, it is called for each write of a manifest, which is held and answered by 504."""
        endpoint = f"http://{HOST}:{self.server_port}"
        retries = {"client_max_retries": "1", "client_retry_timeout": "1"}
        self.options = s3.options | retries | {"aws_endpoint": endpoint}

    def forward(self, method, path, body, headers):
        with closing(HTTPConnection(HOST, self.s3.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    def apply(self):
        """Let the first held write land, and hold no more."""
        self.on_manifest = None
        assert self.forward(*self.held[0])[0] == 200

    def handle_error(self, request, client_address):
        """A client that was interrupted has gone by the time of its answer."""


@contextmanager
def late_store(s3):
    with LateStore(s3) as store:
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _relay(self):
        store, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.command, self.path, body, dict(self.headers)
        if (hook := store.on_manifest) and self.command == "PUT" and self.path.endswith("manifest"):
            store.held.append(request)
            hook()
            status, headers, body = 504, [], b""
        else:
            status, headers, body = store.forward(*request)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        size = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_header("Content-Length", size)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def log_message(self, *_):
        pass
