"""A web server on the loopback address, which can misbehave. The benchmark uses it too."""

import contextlib
import http.server
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Seen(NamedTuple):
    path: str  # with its query
    headers: dict
    start: int
    size: int


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            self.number = len(server.seen)
            server.seen.append(Seen(self.path, dict(self.headers), 0, 0))
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        with contextlib.suppress(ConnectionError):
            if not server.meddle(self):
                self.serve()

    def serve(self, share=1):
        """Send the file, or break off after this share of it."""
        server = self.server
        path = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if path.is_dir() and server.lists:
            self.directory = server.folder
            return super().do_GET()
        if not path.is_file():
            return self.answer(404)
        status, start = path.stat(), 0
        end, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked:
            start = int(asked[1])
            end = min(int(asked[2]) + 1, end, start + server.most_bytes)
            if start >= end:
                return self.answer(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        server.seen[self.number] = server.seen[self.number]._replace(start=start, size=end - start)
        self.answer(206 if asked else 200, headers, end - start)
        with path.open("rb") as file:
            if count := int((end - start) * share):
                self.connection.sendfile(file, start, count)
        self.close_connection = share < 1
        return True

    def answer(self, status, headers=(), size=0):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": size}.items():
            self.send_header(name, value)
        self.end_headers()
        return True

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    """`meddle(handler)` sees each request first, and returns true if it has answered."""

    request_queue_size = 64
    block_on_close = False

    def __init__(self, folder, *, delay=0, ranges=True, lists=True, most_bytes=1 << 60, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay, self.ranges, self.lists = folder, delay, ranges, lists
        self.most_bytes, self.meddle = most_bytes, lambda handler: False
        self.seen, self.lock, self.busy, self.most_busy = [], threading.Lock(), 0, 0
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def sent(self):
        return sum(one.size for one in self.seen)

    @property
    def paths(self):
        return {urlsplit(one.path).path for one in self.seen}

    def handle_error(self, *arguments):
        pass  # a client that hangs up

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
