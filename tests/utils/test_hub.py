"""Errors for gated and private repositories, with huggingface_hub as the client of a loopback server."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub.errors import GatedRepoError

from cfg_core.data.config import DataConfig
from cfg_core.data.loading import find_source
from cfg_core.errors import InputError
from cfg_core.models.codecs import compute_vae_digest
from cfg_core.models.external.pipeline_files import is_pipeline
from cfg_core.utils.hub import fetch_model_directory, wrap_load_errors
from tests.support import REPOSITORY_ROOT

COMMIT = "d" * 40
FILE_NAMES = ["model_index.json", "config.json", "train.parquet"]
REPOSITORY_NAMES = ["anonymous", "unaccepted", "private"]
LOADERS = {
    "model.pretrained": is_pipeline,
    "model.codec": compute_vae_digest,
    "score.alignment": lambda name: fetch_model_directory(name, "score.alignment"),
    "data.source": lambda name: find_source(DataConfig(source=f"hf://{name}")),
}


def print_access_errors():
    """Print the error for each config key and repository as JSON.

    huggingface_hub reads HF_ENDPOINT when it is imported, so this runs in a subprocess.
    """
    messages = {}
    for key, load_repository in LOADERS.items():
        for name in REPOSITORY_NAMES:
            try:
                load_repository(f"maker/{name}")
            except InputError as error:
                messages[f"{key} {name}"] = str(error)
    print(json.dumps(messages))


class GatedHubHandler(BaseHTTPRequestHandler):
    """Like the hub, it lists a gated repository's files and denies their download, and hides a private repository."""

    def do_GET(self):
        status, error_code = 200, None
        body = None
        if "/private" in self.path:
            status, error_code = 401, "RepoNotFound"
        elif "/resolve/" in self.path:
            status = 401 if "/anonymous" in self.path else 403
            error_code = "GatedRepo"
        elif "/tree/" in self.path:
            body = [{"type": "file", "path": name, "size": 2, "oid": COMMIT} for name in FILE_NAMES]
        else:
            body = {"id": "maker/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILE_NAMES]}
        content = json.dumps(body or {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    """The error message for each config key and repository, by "KEY REPOSITORY"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(tmp_path_factory.mktemp("hub")), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", __name__]
        try:
            return json.loads(subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, text=True))
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("name", REPOSITORY_NAMES)
@pytest.mark.parametrize("key", LOADERS)
def test_access_error_names_key_repository_and_login_remedy(messages, key, name):
    message = messages[f"{key} {name}"]
    assert message.startswith(f"{key}: ")
    for expected in (f"maker/{name}", "licence", "hf auth login", "HF_TOKEN"):
        assert expected in message
    assert ("HTTP status 401" in message) == (name == "private")


def test_gated_repository_error_in_cause_chain_gives_login_remedy():
    cause = GatedRepoError.__new__(GatedRepoError)  # Its constructor differs between versions of huggingface_hub.
    with pytest.raises(InputError, match=r"^key: .*gated.*HF_TOKEN"), wrap_load_errors("key"):
        raise OSError("cannot load the config") from cause


def test_other_error_keeps_cause_and_advice():
    with pytest.raises(InputError, match=r"^key: disk full\. Retry$"), wrap_load_errors("key", ". Retry"):
        raise OSError("disk full")


if __name__ == "__main__":
    print_access_errors()
