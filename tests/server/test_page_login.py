"""Web UI authentication: login links, sessions, CSRF protection and security headers."""

import re
import time
from importlib import import_module

import httpx
import pytest
import time_machine

from memoryd.server.ui import login_links, sessions
from memoryd.server.ui.login_links import create_login_link
from tests.helpers.page_client import PageClient
from tests.helpers.processes import TOKEN, wait_until


@pytest.fixture
def anonymous_client(memory):
    return PageClient(memory, log_in=False)


def test_every_view_and_form_requires_login(anonymous_client, api):
    scoped_token = api.post("/v1/tokens", json={"name": "client", "spaces": ["default"]}).json()["token"]
    anonymous_client.http.headers["Authorization"] = f"Bearer {scoped_token}"
    modules = ("views", "editing", "prompts", "activity", "forgetting", "help_views")
    routes = [route for m in modules for route in import_module(f"memoryd.server.ui.{m}").router.routes]
    assert len(routes) > 20
    for route in routes:
        for method in route.methods:
            response = anonymous_client.http.request(method, re.sub(r"{.*?}", "1", route.path))
            assert response.status_code == 401, route.path
            assert 'name="token"' in response.text, route.path
    assert anonymous_client.open_path("/").response.url.path == "/ui"
    assert "not the owner's token" in anonymous_client.submit_form("Log in", token=scoped_token).text


def test_login_link_is_single_use_and_omits_token(anonymous_client):
    link = create_login_link("", TOKEN)
    response = anonymous_client.http.get(link, follow_redirects=False)
    cookie = response.headers["set-cookie"]
    assert TOKEN not in link + cookie
    assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", "Path=/ui"))
    assert anonymous_client.http.get(response.headers["location"]).status_code == 200
    assert anonymous_client.http.get("/v1/status").status_code == 401
    anonymous_client.http.cookies.clear()
    assert "has been used" in anonymous_client.open_path(link).text


def test_session_requires_both_cookie_and_url_key(memory):
    owner_client, other_client = PageClient(memory), PageClient(memory)
    for path in ("/ui", "/ui/export", "/ui/login", "/ui/login?code=1", f"/ui?key={other_client.key}"):
        response = owner_client.http.get(path)
        assert response.status_code == 401, path
        assert owner_client.key not in response.text, path
    # Bookmarked URLs remain valid.
    assert owner_client.http.get(create_login_link("", TOKEN)).url.params["key"] == owner_client.key
    assert owner_client.open_path("/ui").response.status_code == 200
    owner_client.http.cookies.clear()
    assert owner_client.open_path("/ui").response.status_code == 401


def test_expired_altered_and_wrongly_signed_links_are_rejected(anonymous_client):
    altered_link = create_login_link("", TOKEN).replace("code=", "code=9")
    with time_machine.travel(time.time() - login_links.LINK_LIFETIME_MINUTES * 60 - 1):
        expired_link = create_login_link("", TOKEN)
    for link in (
        expired_link,
        altered_link,
        create_login_link("", "another token"),
        "/ui/login?code=é-%00",
    ):
        assert anonymous_client.http.get(link).status_code == 401
    assert not anonymous_client.http.cookies


def test_token_login_redirects_only_to_ui_paths(anonymous_client):
    anonymous_client.open_path("/ui/lore", space="a b")
    assert anonymous_client.submit_form("Log in", token=f" {TOKEN}\n").response.url.params["space"] == "a b"
    response = anonymous_client.http.post(
        "/ui/login?back=//elsewhere.invalid/ui/",
        data={"token": TOKEN},
        headers={"X-Forwarded-Proto": "https"},
        follow_redirects=False,
    )
    assert response.headers["location"].startswith("/ui?key=")
    assert "Secure" in response.headers["set-cookie"]


def test_session_survives_restart_but_not_logout_expiry_or_token_change(memory, monkeypatch):
    original_client = PageClient(memory)

    def is_session_valid(token=TOKEN):
        restarted_client = PageClient(memory, token, log_in=False)
        restarted_client.http.cookies.update(cookies)
        return restarted_client.http.get(f"/ui?key={original_client.key}").status_code == 200

    cookies = dict(original_client.http.cookies)
    assert is_session_valid()
    assert not is_session_valid("a new token")
    with monkeypatch.context() as patch_context:
        expired_time = time.time() + sessions.SESSION_DAYS * 86_400 + 1
        patch_context.setattr(time, "time", lambda: expired_time)
        assert not is_session_valid()
    original_client.open_path("/ui")
    original_client.submit_form("Log out")
    assert not is_session_valid()


def test_cross_origin_and_other_session_forms_are_rejected(memory):
    owner_client, other_client = PageClient(memory), PageClient(memory)
    valid_fields, other_session_fields = (
        client.open_path("/ui/facts").buttons[-1]["fields"] for client in (owner_client, other_client)
    )
    action = f"/ui/facts?key={owner_client.key}"
    attempts = [
        ({}, {}),
        (other_session_fields, {}),
        (valid_fields, {"Origin": "http://localhost:8000"}),
        (valid_fields, {"Origin": "null"}),
        (valid_fields, {"Sec-Fetch-Site": "same-site"}),
        (valid_fields, {"Sec-Fetch-Site": "cross-site"}),
        (valid_fields, {"Host": "elsewhere.invalid:8765"}),
    ]
    for fields, headers in attempts:
        response = owner_client.http.post(action, data=fields | {"text": "I like tea."}, headers=headers)
        assert response.status_code == 403, headers
    assert not memory.queries.list_facts("default")
    headers = {"Origin": "http://localhost:8765", "Sec-Fetch-Site": "same-origin"}
    owner_client.http.post(action, data=valid_fields | {"text": "I like tea."}, headers=headers)
    assert len(memory.queries.list_facts("default")) == 1


def test_every_response_has_content_security_policy_and_no_store(memory, anonymous_client):
    owner_client = PageClient(memory)
    views = [
        anonymous_client.open_path("/ui"),
        *map(owner_client.open_path, ("/ui", "/ui/nothing", "/ui/facts?page=x")),
    ]
    responses = [view.response for view in views]
    assert [response.status_code for response in responses] == [401, 200, 404, 422]
    for response in responses:
        assert response.headers["content-security-policy"].startswith("default-src 'none'; style-src 'self';")
        assert response.headers["cache-control"] == "no-store"


def test_run_and_page_commands_print_valid_login_links(start_daemon, cli):
    assert "memoryd run" in cli("page", check=False).stderr
    daemon = start_daemon()
    logged_link = wait_until(lambda: re.search(r"http\S+code=\S+(?=\n)", daemon.log.read_text()))[0]
    for link in (logged_link, cli("page").stdout.strip()):
        assert "Connect a frontend" in httpx.get(link, follow_redirects=True).text
    assert TOKEN not in daemon.log.read_text()


def test_login_link_is_not_written_to_journal(start_daemon):
    daemon = start_daemon(environment={"JOURNAL_STREAM": "8:1"})
    wait_until(lambda: "`memoryd page`" in daemon.log.read_text())
    assert "code=" not in daemon.log.read_text()
