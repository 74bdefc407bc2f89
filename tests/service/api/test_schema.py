"""Schemathesis makes requests from the OpenAPI document, valid and not, and checks the answers against it."""

import re
import subprocess
import sys
from pathlib import Path

from harness.live import Server, generate_walk_npy, write_small_model

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_generated_requests_cause_no_server_error_and_no_undocumented_response(tmp_path):
    with Server(tmp_path, model=write_small_model(tmp_path), api_key="a-key-that-cannot-be-revoked") as server:
        server.http.post("/galleries/default/subjects/ada/walks", content=generate_walk_npy(1)).raise_for_status()
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            str(server.http.base_url.join("/openapi.json")),
        ]
        command += ["--header", f"Authorization: {server.http.headers['Authorization']}", "--checks", CHECKS]
        command += ["--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "0", "--no-color"]
        # A camera or a webhook would connect to the made-up address, and an event stream never ends.
        command += ["--exclude-operation-id-regex", "^(set_camera|create_webhook|stream_events)$"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout
    assert int(re.search(r"(\d+) generated", process.stdout)[1]) > 100
