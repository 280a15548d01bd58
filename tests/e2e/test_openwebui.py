"""End-to-end tests of the Filter in Open WebUI, which is too large to install here.

Set TEST_OPEN_WEBUI to its executable.
"""

import json
import os
from types import SimpleNamespace

import httpx
import pytest

from memoryd.core.paths import HomePaths
from tests.e2e.frontends import (
    find_free_port,
    get_fact_texts,
    launch_chromium,
    new_page,
    run_daemon_command,
    run_server,
    save_screenshot,
)
from tests.helpers.processes import Daemon, wait_until
from tests.helpers.scripted_llm import Reply, ScriptedLlm

EXECUTABLE = os.environ.get("TEST_OPEN_WEBUI")
pytestmark = [pytest.mark.e2e, pytest.mark.skipif(not EXECUTABLE, reason="TEST_OPEN_WEBUI is not set")]

ALLERGY, QUESTION = "I am allergic to peanuts.", "What am I allergic to?"
OLLAMA_MODEL = "llama:latest"


def build_reply(request):
    if request.path != "/api/chat":
        return "I see."
    line = {"model": OLLAMA_MODEL, "message": {"role": "assistant", "content": "I see."}, "done": True}
    return Reply(chunks=[json.dumps(line).encode() + b"\n"])


@pytest.fixture(scope="module")
def e2e_environment(tmp_path_factory, embedder):
    root, port = tmp_path_factory.mktemp("webui"), find_free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        ScriptedLlm() as llm,
        Daemon(HomePaths.from_directory(root / "home")) as daemon,
        launch_chromium() as browser,
    ):
        llm.respond = build_reply
        llm.pages["/api/tags"] = Reply(body={"models": [{"name": OLLAMA_MODEL, "model": OLLAMA_MODEL}]})
        variables = {
            "DATA_DIR": str(root),
            "OFFLINE_MODE": "true",
            "RAG_EMBEDDING_ENGINE": "openai",
            "OPENAI_API_BASE_URL": llm.url,
            "OLLAMA_BASE_URL": llm.url.removesuffix("/v1"),
            "BYPASS_MODEL_ACCESS_CONTROL": "true",
        }
        command = [EXECUTABLE, "serve", "--host", "127.0.0.1", "--port", str(port)]
        with run_server(command, url, root, **variables):
            admin = httpx.post(
                f"{url}/api/v1/auths/signup", json=build_credentials("admin"), timeout=60
            ).json()
            environment = SimpleNamespace(
                root=root, url=url, llm=llm, daemon=daemon, browser=browser, admin=admin
            )
            assert "Checked" in run_connect_command(environment)
            yield environment


def build_credentials(name):
    return {"name": name, "email": f"{name}@example.org", "password": "a test password"}


def run_connect_command(environment):
    return run_daemon_command(
        environment.daemon,
        "connect",
        "open-webui",
        environment.url,
        OPEN_WEBUI_API_KEY=environment.admin["token"],
    )


class Account:
    """A new Open WebUI account, signed in with a separate browser context."""

    def __init__(self, environment, name):
        admin_headers = {"Authorization": f"Bearer {environment.admin['token']}"}
        body = build_credentials(name) | {"role": "user"}
        account = httpx.post(
            f"{environment.url}/api/v1/auths/add", json=body, headers=admin_headers, timeout=60
        ).json()
        self.environment, self.space = environment, f"openwebui/{account['id']}"
        self.id, self.token = account["id"], account["token"]
        self.page = new_page(environment.browser, environment.url)
        self.page.add_init_script(f"localStorage.token = {json.dumps(account['token'])}")

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {self.token}"}
        response = httpx.post(f"{self.environment.url}/api/v1{path}", json=body, headers=headers, timeout=60)
        return response.raise_for_status().json()

    def get_chat_id(self):
        self.page.wait_for_url("**/c/*")
        return self.page.url.rpartition("/")[2]

    def share_chat(self, other, share_mode):
        """Share the open chat with the account `other`. Returns the share id."""
        chat_id = self.get_chat_id()
        share_id = self.post(f"/chats/{chat_id}/share", share_mode=share_mode)["share_id"]
        grant = {"principal_type": "user", "principal_id": other.id, "permission": "read"}
        self.post(f"/chats/shared/{chat_id}/access/update", access_grants=[grant], share_mode=share_mode)
        return share_id

    def open_chat(self, chat_id):
        self.page.goto(f"/c/{chat_id}")
        self.page.get_by_text("I see.").last.wait_for()

    def set_filter_enabled(self, enabled):
        self.post("/functions/id/memoryd/valves/user/update", enabled=enabled)

    def wait_for_messages(self, expected_count):
        wait_until(
            lambda: self.environment.daemon.get("/v1/status", space=self.space)["messages"] == expected_count
        )

    def export_space(self):
        return run_daemon_command(self.environment.daemon, "export", "--space", self.space)

    def start_chat(self, model="scripted", extra_query=""):
        self.page.goto(f"/?model={model}{extra_query}")

    def send_message(self, text):
        self.page.locator("#chat-input").fill(text)
        return self.capture_prompt(lambda: self.page.click("#send-message-button"))

    def capture_prompt(self, action):
        llm, request_count = self.environment.llm, len(self.environment.llm.requests)
        action()
        # Ignore title and tag requests, which are not streamed.
        [request] = wait_until(
            lambda: [request for request in llm.requests[request_count:] if request.body.get("stream")]
        )
        self.last_request_path = request.path
        self.page.get_by_text("I see.").last.wait_for()
        return json.dumps(request.messages)

    def get_facts(self):
        return get_fact_texts(self.environment.daemon, self.space)


def test_recall_is_per_account_on_openai_and_ollama_connections(e2e_environment):
    ann, bob = Account(e2e_environment, "ann"), Account(e2e_environment, "bob")
    ann.start_chat()
    ann.send_message(ALLERGY)
    wait_until(lambda: "peanuts" in ann.get_facts())
    wait_until(lambda: e2e_environment.daemon.get("/v1/status", space=ann.space)["messages"] == 2)
    ann.start_chat()
    assert "peanuts" in ann.send_message(QUESTION)
    save_screenshot(ann.page, "open-webui-chat")
    ann.start_chat(OLLAMA_MODEL)
    assert "peanuts" in ann.send_message(QUESTION)
    assert ann.last_request_path == "/api/chat"
    bob.start_chat()
    assert "peanuts" not in bob.send_message(QUESTION)


def test_edited_text_is_absent_from_next_prompt(e2e_environment):
    cy = Account(e2e_environment, "cy")
    cy.start_chat()
    cy.send_message("I live in Lisbon.")
    wait_until(lambda: "Lisbon" in cy.get_facts())
    cy.page.locator(".user-message").hover()
    cy.page.click(".edit-user-message-button")
    cy.page.locator("textarea[id^=message-edit]").fill("I live in Oslo.")
    assert "Lisbon" not in cy.capture_prompt(lambda: cy.page.click("#confirm-edit-message-button"))
    wait_until(lambda: "Oslo" in cy.get_facts())
    assert "Lisbon" not in cy.get_facts()


def test_temporary_chat_is_not_recorded(e2e_environment):
    di = Account(e2e_environment, "di")
    di.start_chat(extra_query="&temporary-chat=true")
    di.send_message(ALLERGY)
    di.start_chat()
    assert "peanuts" not in di.send_message(QUESTION)
    wait_until(lambda: e2e_environment.daemon.get("/v1/status", space=di.space)["messages"] == 2)


def test_database_import_skips_messages_recorded_by_filter(e2e_environment):
    eve = Account(e2e_environment, "eve")
    eve.start_chat()
    eve.send_message(ALLERGY)
    wait_until(lambda: e2e_environment.daemon.get("/v1/status", space=eve.space)["messages"] == 2)
    assert ": 0 new." in run_daemon_command(
        e2e_environment.daemon, "import", e2e_environment.root / "webui.db"
    )


def test_chat_shared_for_replies_gets_no_memory_and_separates_authors(e2e_environment):
    gus, hal = Account(e2e_environment, "gus"), Account(e2e_environment, "hal")
    gus.start_chat()
    gus.send_message(ALLERGY)
    wait_until(lambda: "peanuts" in gus.get_facts())
    gus.start_chat()
    gus.send_message("Let us plan a dinner.")
    gus.wait_for_messages(4)
    chat_id = gus.get_chat_id()
    gus.share_chat(hal, "continue")
    assert "peanuts" not in gus.send_message(QUESTION)
    hal.open_chat(chat_id)
    assert "peanuts" not in hal.send_message("I am allergic to shellfish.")
    gus.post(f"/chats/shared/{chat_id}/access/update", access_grants=[], share_mode=None)
    gus.open_chat(chat_id)
    prompt = gus.send_message(QUESTION)
    assert "shellfish" in prompt
    assert "peanuts" not in prompt
    gus.wait_for_messages(4)
    hal.wait_for_messages(0)

    run_daemon_command(e2e_environment.daemon, "import", e2e_environment.root / "webui.db")
    assert "shellfish" not in gus.export_space()
    assert "shellfish" in hal.export_space()
    assert "dinner" not in hal.export_space()


def test_a_clone_of_a_shared_chat_does_not_record_the_original_messages(e2e_environment):
    ida, jon = Account(e2e_environment, "ida"), Account(e2e_environment, "jon")
    ida.start_chat()
    ida.send_message(ALLERGY)
    ida.wait_for_messages(2)
    jon.open_chat(jon.post(f"/chats/{ida.share_chat(jon, None)}/clone/shared")["id"])
    jon.send_message("I live in Porto.")
    jon.wait_for_messages(2)
    run_daemon_command(e2e_environment.daemon, "import", e2e_environment.root / "webui.db")
    assert "Porto" in jon.export_space()
    assert "peanuts" not in jon.export_space()


def test_turns_made_with_the_filter_disabled_are_never_recorded(e2e_environment):
    kim = Account(e2e_environment, "kim")
    kim.set_filter_enabled(False)
    kim.start_chat()
    kim.send_message(ALLERGY)
    assert f"Skipped the account {kim.id}" in run_daemon_command(
        e2e_environment.daemon, "import", e2e_environment.root / "webui.db"
    )
    kim.set_filter_enabled(True)
    kim.open_chat(kim.get_chat_id())
    kim.send_message("I live in Turin.")
    kim.wait_for_messages(2)
    run_daemon_command(e2e_environment.daemon, "import", e2e_environment.root / "webui.db")
    assert "Turin" in kim.export_space()
    assert "peanuts" not in kim.export_space()


def test_chat_works_while_daemon_is_down_and_syncs_on_next_turn(e2e_environment):
    flo = Account(e2e_environment, "flo")
    flo.start_chat()
    e2e_environment.daemon.__exit__()
    try:
        flo.send_message(ALLERGY)
        flo.page.get_by_text("No answer from memoryd").first.wait_for()
        save_screenshot(flo.page, "open-webui-daemon-down")
    finally:
        e2e_environment.daemon.__enter__()
    assert "Checked" in run_connect_command(e2e_environment)  # the restarted daemon has a new port
    flo.send_message("Good morning.")
    wait_until(lambda: "peanuts" in flo.get_facts())
