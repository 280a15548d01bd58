"""Scoped API tokens: creation, access control, revocation and storage."""

import json
import os

import pytest


def build_auth_headers(token):
    return {"Authorization": f"Bearer {token}"}


def test_token_grants_access_to_its_spaces_until_revoked(api):
    token = api.post("/v1/tokens", json={"name": "a/b", "spaces": ["aria"], "prefix": "st/"}).json()["token"]

    def get_status_code(space):
        return api.get("/v1/facts", params={"space": space}, headers=build_auth_headers(token)).status_code

    assert [get_status_code(space) for space in ("aria", "st/bo", "aria2", "st", "default")] == [
        200,
        200,
        403,
        403,
        403,
    ]
    assert api.delete("/v1/tokens/a%2Fb").status_code == 204
    assert get_status_code("aria") == 401
    assert api.delete("/v1/tokens/a%2Fb").status_code == 404


def test_only_owner_can_manage_tokens(api):
    scoped_headers = build_auth_headers(
        api.post("/v1/tokens", json={"name": "one", "spaces": ["aria"]}).json()["token"]
    )
    assert (
        api.post("/v1/tokens", json={"name": "two", "prefix": "a"}, headers=scoped_headers).status_code == 403
    )
    assert api.get("/v1/tokens", headers=scoped_headers).status_code == 403
    assert api.delete("/v1/tokens/one", headers=scoped_headers).status_code == 403


@pytest.mark.parametrize(
    "body",
    [
        {"name": "taken", "prefix": "b"},
        {"name": "x"},
        {"name": "x", "prefix": ""},
        {"name": "\0", "prefix": "b"},
    ],
)
def test_token_requires_unique_name_and_scope(api, body):
    api.post("/v1/tokens", json={"name": "taken", "prefix": "a"})
    assert api.post("/v1/tokens", json=body).status_code in (400, 422)
    assert [token["prefix"] for token in api.get("/v1/tokens").json()["tokens"]] == ["a"]


def test_token_commands_print_token_once_and_store_only_its_hash(start_daemon, cli, home):
    daemon = start_daemon()
    token = cli("token", "create", "my phone", "--space", "aria").stdout.strip()
    assert daemon.http.get("/v1/facts", headers=build_auth_headers(token)).status_code == 200
    list_output = cli("token", "list", "--json").stdout
    assert [(entry["name"], entry["spaces"]) for entry in json.loads(list_output)["tokens"]] == [
        ("my phone", ["aria"])
    ]
    assert token not in list_output
    assert not any(
        token.encode() in path.read_bytes() for path in home.data_directory.iterdir() if path.is_file()
    )
    cli("token", "revoke", "my phone")
    assert daemon.http.get("/v1/facts", headers=build_auth_headers(token)).status_code == 401


def test_deleted_token_file_is_replaced_without_restart(start_daemon, cli, home):
    daemon = start_daemon(TOKEN="")
    old_token = home.token_path.read_text().strip()
    home.token_path.unlink()
    new_token = cli("token", "owner").stdout.strip()
    responses = [
        daemon.http.get("/v1/tokens", headers=build_auth_headers(token)) for token in (new_token, old_token)
    ]
    assert [response.status_code for response in responses] == [200, 401]
    mismatch_result = cli(
        "token", "owner", check=False, env=os.environ | {"MEMORYD_TOKEN": "another-long-token"}
    )
    assert mismatch_result.stdout == ""
    assert "different MEMORYD_TOKEN" in mismatch_result.stderr
