"""Stands before the real S3 server, and injects the faults that it never has."""

import contextlib
import http.client
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """``server.hook`` sees each request first. It may answer it, or set ``cut``."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        self.cut = False
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers.get("Range")))
        if self.server.hook(self):
            return
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, self.body, headers)
            response = upstream.getresponse()
            self.answer(response.status, response.read(), response.getheaders())

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def refuse(self, status, code, headers=()):
        body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>"
        self.answer(status, body.encode(), headers)
        return True

    def answer(self, status, body, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if self.cut else body)
        self.close_connection |= self.cut

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy_for(endpoint, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.upstream = urllib.parse.urlsplit(endpoint).netloc
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        server.hook, server.requests = lambda request: False, []
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
