#!/usr/bin/env bash
# Runs a command with TEST_POSTGRES_URL pointing at a throwaway PostgreSQL server.
set -euo pipefail

bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
temp_directory=$(mktemp -d)
port=$(cd / && python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
as=()
if [ "$(id -u)" = 0 ]; then # the server refuses to run as root
  chown postgres "$temp_directory"
  as=(runuser -u postgres --)
fi
server() { (cd "$temp_directory" && "${as[@]}" "$bin/$1" -D "$temp_directory/data" "${@:2}" >/dev/null); }
trap 'server pg_ctl -m immediate stop || true; rm -rf "$temp_directory"' EXIT

server initdb -A trust -E UTF8 -U postgres --no-sync
server pg_ctl -l "$temp_directory/log" -o "-p $port -k $temp_directory -c listen_addresses=127.0.0.1 -c fsync=off" start
TEST_POSTGRES_URL="postgresql://postgres@127.0.0.1:$port/postgres" "$@"
