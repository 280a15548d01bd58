#!/usr/bin/env bash
# Runs a command with TEST_LLAMA_URL set to a real llama.cpp server, then stops the server.
# Usage: .ci/llama.sh .venv/bin/pytest -m llama
# The first run needs micromamba and the network. It caches the server and a 145 MB model.
set -euo pipefail

[ $# -gt 0 ] || { echo "Usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }

build=9222
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/memoryd-ci/llama-$build
model=$cache/smol.gguf
temp_directory=$(mktemp -d)
server=

clean_up() {
    if [ -n "$server" ]; then
        # On SIGTERM it would first finish its reply, and it has nothing to save.
        kill -KILL "$server" 2>/dev/null || true
        wait "$server" 2>/dev/null || true
    fi
    rm -rf "$temp_directory"
}
trap clean_up EXIT

make_model() {
    HF_HUB_CACHE=$temp_directory/hub "$root/.venv/bin/uv" run --quiet --python "$root/.venv/bin/python" \
        --script "$root/.ci/make_gguf.py" HuggingFaceTB/SmolLM2-135M-Instruct "$temp_directory/f16.gguf"
    # This build is several times faster on a quantised model.
    "$cache/env/bin/llama-quantize" "$temp_directory/f16.gguf" "$model.part" Q8_0 >"$temp_directory/log" 2>&1 ||
        { tail "$temp_directory/log" >&2; exit 1; }
    mv "$model.part" "$model"
}

mkdir -p "$cache"
{
    flock 9
    if [ ! -f "$cache/installed" ]; then
        rm -rf "$cache/env"
        micromamba create --quiet --yes --prefix "$cache/env" -c conda-forge "llama.cpp=$build=cpu*"
        touch "$cache/installed"
    fi
    [ -f "$model" ] || make_model
} 9>"$cache/lock"

port=$("$root/.venv/bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$cache/env/bin/llama-server" -m "$model" --alias smol --host 127.0.0.1 --port "$port" \
    -c 4096 -np 1 -t 2 >"$temp_directory/log" 2>&1 &
server=$!
curl -fs --noproxy '*' --retry 60 --retry-delay 1 --retry-all-errors -o /dev/null "http://127.0.0.1:$port/health" ||
    { echo "llama-server did not start:" >&2; tail "$temp_directory/log" >&2; exit 1; }

TEST_LLAMA_URL=http://127.0.0.1:$port/v1 "$@"
