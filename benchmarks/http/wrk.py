"""Generates load with `wrk`, pinned to its own core."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.http.servers import CLIENT_CORE

LUA_SCRIPT = """
local requests, index = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  index = index % #requests + 1
  return requests[index]
end
function done(summary)
  local failures = 0
  for _, count in pairs(summary.errors) do failures = failures + count end
  print(string.format("[%d, %f, %d]", summary.requests, summary.duration / 1e6, failures))
end
"""


def run_wrk(
    url: str, bodies: list[bytes], connection_count: int, seconds: int
) -> tuple[int, float]:
    """POST `bodies` round-robin. Return the request count and the duration in seconds."""
    with TemporaryDirectory() as directory:
        script_path, bodies_path = Path(directory, "script.lua"), Path(directory, "bodies")
        script_path.write_text(LUA_SCRIPT)
        bodies_path.write_bytes(b"\n".join(bodies))
        options = [
            "-t1",
            f"-c{connection_count}",
            f"-d{seconds}",
            "--timeout",
            "30",
            "-s",
            script_path,
        ]
        output = subprocess.check_output(
            ["taskset", "-c", str(CLIENT_CORE), "wrk", *options, url, "--", bodies_path]
        )
    request_count, duration, failure_count = json.loads(output.splitlines()[-1])
    assert not failure_count, output.decode()
    return request_count, duration
