import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.helpers.mock_hub import Hub


@pytest.fixture
def hub(llama, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {file.name: file.read_bytes() for file in llama.iterdir()} | {"pytorch_model.bin": b"unwanted"}
    server.requests, server.refusal, server.limits = [], (200, {}), lambda method, path: False
    server.limit = (429, {"RateLimit": '"resolvers";r=0;t=3000', "Retry-After": "3000"})
    server.breaks_after, server.sent_bytes = lambda path: None, 0
    server.is_gated = server.uses_xet = server.serves_ranges = False
    server.is_silent = lambda method, path: False
    server.closing = threading.Event()
    server.environment = environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    server.command = ["gen-text", "hi", "-n", "4", "-m", "some/model"]
    server.jz = lambda *more: subprocess.run(
        [sys.executable, "-m", "jiuzhang_cli", *server.command, *more],
        env=environment,
        capture_output=True,
        text=True,
        timeout=90,
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
