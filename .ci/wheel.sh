#!/usr/bin/env bash
# Builds the wheel and runs it from another directory, with its migrations, units and example config.
set -euo pipefail

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
.venv/bin/uv build --quiet --wheel --out-dir "$temp_directory"
UV_TOOL_DIR=$temp_directory/tools UV_TOOL_BIN_DIR=$temp_directory/bin \
  .venv/bin/uv tool install --quiet --python .venv/bin/python "$temp_directory"/memoryd-*.whl

cd "$temp_directory"
export MEMORYD_HOME="$temp_directory/home" XDG_CONFIG_HOME="$temp_directory/config"
bin/memoryd --help >/dev/null
bin/memoryd demo >demo.txt
grep -q 'Aela.*superseded' demo.txt
bin/memoryd init --yes
bin/memoryd service install >/dev/null
grep -q Type=notify config/systemd/user/memoryd.service
bin/memoryd doctor
