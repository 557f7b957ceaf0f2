"""The routes by which huggingface_hub lists and downloads a data set."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0" * 20


@contextmanager
def hub_with(repo, files):
    """Gives its URL."""
    listing = {
        "id": repo,
        "sha": COMMIT,
        "siblings": [{"rfilename": name, "size": len(data)} for name, data in files.items()],
    }
    pages = {f"/datasets/{repo}/resolve/{COMMIT}/{name}": data for name, data in files.items()}
    pages |= dict.fromkeys(
        [f"/api/datasets/{repo}", f"/api/datasets/{repo}/revision/{COMMIT}"], json.dumps(listing).encode()
    )

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_HEAD(self):
            self.data = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if self.data else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(self.data).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.data)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()
