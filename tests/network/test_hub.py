"""A server that has no such revision is not a failure to connect."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.commands import python

pytest.importorskip("transformers")

SCRIPT = """
from skprobe.network.loading import load_model
for revision in ("named", "bare"):
    try:
        load_model(f"hf:team/model@{revision}")
    except OSError as error:
        print(error)
"""


class NotFound(BaseHTTPRequestHandler):
    """The hub names the cause in a header. A mirror may not."""

    def do_HEAD(self):
        self.send_response(404)
        if "named" in self.path:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_missing_revision_is_named(tmp_path):
    with HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        result = python("-c", SCRIPT, cwd=tmp_path, no_proxy="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1", **hub)
        server.shutdown()
    for revision in ("named", "bare"):
        assert f"The revision '{revision}' of team/model is not found" in result.stdout, result.stderr
