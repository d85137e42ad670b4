# Functions for the scripts in this directory. They install into .venv, and require only Python.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
export PATH=$venv/bin:$venv/programs/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1

exit_with_error() {
    echo "$1" >&2
    exit 1
}

has_command() {
    command -v "$1" >/dev/null
}

create_venv() {
    [ -x "$venv/bin/pip" ] && return
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        exit_with_error "Expected Python 3.11 or newer, got $("$python" --version). Set PYTHON."
    echo "Setting up $venv. The first run takes a few minutes." >&2
    "$python" -m venv "$venv"
}

# install_project [EXTRAS]: an editable install, with the locked dependencies.
install_project() {
    create_venv
    local pip_install=(pip install --quiet --constraint "$root/requirements.lock")
    # Building with the venv's own setuptools lets later runs work offline.
    "${pip_install[@]}" setuptools
    "${pip_install[@]}" --no-build-isolation -e "$root${1:-}"
}

install_uv() {
    has_command uv || { create_venv && pip install --quiet uv; }
}

conda=$(command -v micromamba mamba conda | head -n 1) || true

# install_conda_package PREFIX PACKAGE
install_conda_package() {
    local subcommand=create
    [ -d "$1/conda-meta" ] && subcommand=install
    "$conda" $subcommand --quiet --yes --prefix "$1" --override-channels -c conda-forge "$2"
}

install_apt_package() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
}

# install_program COMMAND DEBIAN_PACKAGE [CONDA_FORGE_PACKAGE]: no-op if COMMAND exists.
install_program() {
    has_command "$1" && return
    echo "Installing $1, which the tests require." >&2
    if [ -n "$conda" ] && [ -n "${3:-}" ]; then
        install_conda_package "$venv/programs" "$3"
    elif has_command apt-get; then
        install_apt_package "$2"
    else
        exit_with_error "Cannot install $1: apt-get was not found. Install $1 on the PATH."
    fi
}

# install_optional_program COMMAND: from conda-forge, for tests that are skipped without it.
# Each has a separate prefix, since Valkey's package would replace redis-server.
install_optional_program() {
    has_command "$1" && return
    if [ -n "$conda" ] && install_conda_package "$venv/$1" "$1"; then
        ln -sf "$venv/$1/bin/$1" "$venv/bin/"
    else
        echo "Tests that require $1 will be skipped. Install $1 or micromamba on the PATH." >&2
    fi
}
