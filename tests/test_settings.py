from dataclasses import replace
from functools import partial

import pytest

from gapfield.app.settings import Settings, get_available_memory
from gapfield.core.errors import InputError
from gapfield.core.table.limits import Limits


def test_flags_override_environment_variables(monkeypatch):
    variables = {
        "PORT": "1",
        "WORKERS": "2",
        "HOST": "",
        "ADMIN_KEYS": "a, b,",
        "MAX_FIT_BYTES": "2MiB",
    }
    for name, text in variables.items():
        monkeypatch.setenv(f"GAPFIELD_{name}", text)
    settings = Settings.from_environment(port=3, workers=None)
    assert (settings.port, settings.workers, settings.host) == (3, 2, "127.0.0.1")
    assert settings.admin_keys == ("a", "b")
    assert replace(settings.limits, advice="") == Limits(max_fit_bytes=2 << 20, advice="")


def test_kubernetes_service_link_port_is_ignored(monkeypatch):
    monkeypatch.setenv("GAPFIELD_PORT", "tcp://10.96.0.7:80")
    assert Settings.from_environment().port == 8000


@pytest.mark.parametrize(
    ("cgroup_line", "limit_file"),
    [("0::/pod/box", "pod/memory.max"), ("4:memory:/box", "memory/memory.limit_in_bytes")],
)
def test_default_sizes_follow_cgroup_memory_limit(monkeypatch, tmp_path, cgroup_line, limit_file):
    files = {"proc/self/cgroup": cgroup_line, f"sys/fs/cgroup/{limit_file}": f"{1 << 30}\n"}
    for name, text in (files | {"sys/fs/cgroup/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        "gapfield.app.settings.get_available_memory", partial(get_available_memory, tmp_path)
    )
    settings = Settings(workers=2)
    assert (settings.cache_bytes, settings.max_bytes_in_flight) == (128 << 20, 64 << 20)
    assert settings.spare_processes == 1


@pytest.mark.parametrize(
    ("name", "text"), [("MAX_ROWS", "0"), ("CACHE_BYTES", "lots"), ("ADMIN_KEYS", " , ")]
)
def test_invalid_value_error_names_variable(monkeypatch, name, text):
    monkeypatch.setenv(f"GAPFIELD_{name}", text)
    with pytest.raises(InputError, match=f"GAPFIELD_{name}"):
        Settings.from_environment()
