"""Runs the settings and health checks of the Compose file and the image, without a container."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.redis_servers import HOST, RedisServer, reserve_port
from tests.servers import Server

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose"),
]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compose")  # has no .env file
    shutil.copy(ROOT / "docker-compose.yml", directory)
    command = ["docker-compose", "config", "--format", "json"]
    output = subprocess.check_output(command, cwd=directory, env={"PATH": os.environ["PATH"]})
    return json.loads(output)["services"]


@pytest.fixture(scope="module")
def replica(services, tmp_path_factory):
    settings = {
        name.removeprefix("GAPFIELD_").lower(): value
        for name, value in services["gapfield"]["environment"].items()
        if name not in ("GAPFIELD_STORE", "GAPFIELD_PORT")
    }
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Server(redis.url, **settings) as server,
    ):
        yield server


def read_image_health_check():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.search(r"^HEALTHCHECK .*? CMD (.*)$", dockerfile, re.M)[1])


def passes_with_proxy_set(health_check, port):
    program, *arguments = (re.sub(r":(8000|8080)/", f":{port}/", part) for part in health_check)
    command = [sys.executable if program == "python" else shutil.which(program), *arguments]
    variables = {"http_proxy": f"http://{HOST}:{reserve_port()}", "GAPFIELD_PORT": str(port)}
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


@pytest.mark.parametrize("source", ["image", "gapfield", "proxy"])
def test_health_checks_ignore_http_proxy(services, replica, source):
    health_check = (
        read_image_health_check()
        if source == "image"
        else services[source]["healthcheck"]["test"][1:]
    )
    if health_check[0] == "wget" and not shutil.which("wget"):
        pytest.skip("needs wget")

    assert passes_with_proxy_set(health_check, replica.port)
    assert not passes_with_proxy_set(health_check, reserve_port())


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("172.18.0.5:8000", 200),
        ("[fd00::5]:8000", 200),
        ("gapfield:8000", 200),
        ("other.test", 403),
    ],
)
def test_metrics_accept_replica_address_as_host(replica, host, status):
    assert replica.client.get("/metrics", headers={"Host": host}).status_code == status
