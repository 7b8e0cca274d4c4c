"""A minimal in-memory S3 server on the loopback interface, with fault injection."""

import hashlib
import io
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


def _read_chunked(stream):
    """Return the body that `stream` holds in chunked transfer encoding."""
    body = b""
    while size := int(stream.readline().partition(b";")[0], 16):
        body += stream.read(size)
        stream.readline()
    while stream.readline().strip():  # Skip the trailers.
        pass
    return body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def write_response(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = _read_chunked(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return _read_chunked(io.BytesIO(body)) if "aws-chunked" in self.headers.get("Content-Encoding", "") else body

    def handle_request(self):
        server = self.server
        url = urlparse(self.path)
        body = self.read_body()
        key = unquote(url.path)
        server.requests.append((self.command, key))

        if server.fault:
            status, code = server.fault
            self.write_response(status, f"<Error><Code>{code}</Code><Message>fault</Message></Error>".encode())
        elif "list-type" in url.query:
            self.write_response(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        elif self.command == "POST":
            if "uploadId" in url.query:
                server.objects[key] = server.uploads.pop(key)
            root = "CompleteMultipartUploadResult" if "uploadId" in url.query else "InitiateMultipartUploadResult"
            self.write_response(200, f"<{root}><UploadId>1</UploadId></{root}>".encode())
        elif self.command == "PUT":
            destination = server.uploads if "uploadId" in url.query else server.objects
            destination[key] = body
            self.write_response(200)
        elif self.command == "DELETE":
            server.objects.pop(key, None)
            self.write_response(204)
        elif key not in server.objects:
            self.write_response(404)
        elif match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.write_response(206, server.objects[key][int(match[1]) : int(match[2]) + 1])
        else:
            self.write_response(200, server.objects[key])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_s3():
    """Run the server in a thread.

    Yields:
        The server, with the attributes `uri`, `objects` (content by path), `requests` (method and path of each) and
        `fault`. While `fault` is an HTTP status and an S3 error code, every request fails with them.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects = {}
        server.uploads = {}
        server.requests = []
        server.fault = None
        server.uri = (
            f"s3://me:hunter2@bucket/study?scheme=http&region=local&endpoint_override=127.0.0.1:{server.server_port}"
        )
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
