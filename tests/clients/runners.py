"""Runs client generators, and programs that use the generated code."""

import os
import subprocess
import sysconfig

TSC = "node_modules/.bin/tsc --strict --skipLibCheck --target es2022 --module nodenext"


def run_unchecked(script, directory, stdin=None):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=directory,
        env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"},
        input=stdin,
        capture_output=True,
        text=True,
    )


def run_script(script, directory, stdin=None):
    result = run_unchecked(script, directory, stdin)
    assert result.returncode == 0, f"{stdin or script}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def run_python(source, directory):
    return run_script("python -", directory, source)


def run_typescript(source, directory):
    (directory / "main.mts").write_text(source)
    return run_script(f"{TSC} main.mts && node main.mjs", directory)
