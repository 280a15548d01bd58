"""End-to-end tests of the extension, plugin and watcher in SillyTavern.

Each test uses a separate character.
"""

import json
from types import SimpleNamespace

import pytest

from memoryd.core.paths import HomePaths
from tests.e2e import sillytavern_browser
from tests.e2e.frontends import (
    find_free_port,
    get_fact_texts,
    launch_chromium,
    new_page,
    run_daemon_command,
    save_screenshot,
)
from tests.helpers.processes import Daemon, wait_until
from tests.helpers.scripted_llm import Reply, ScriptedLlm

pytestmark = pytest.mark.e2e

ALLERGY, QUESTION = "I am allergic to peanuts.", "What am I allergic to?"


def build_reply(request):
    return Reply(body={"choices": [{"text": "I see."}]}) if "prompt" in request.body else "I see."


@pytest.fixture(scope="module")
def e2e_environment(tmp_path_factory, embedder):
    """Install SillyTavern, start it once, run `memoryd connect sillytavern`, and yield the servers."""
    root, port = tmp_path_factory.mktemp("tavern"), find_free_port()
    directory, url = root / "SillyTavern", f"http://127.0.0.1:{port}"
    sillytavern_browser.install_sillytavern(directory, port)
    with sillytavern_browser.run_sillytavern(directory, url):
        pass
    with (
        ScriptedLlm() as llm,
        Daemon(HomePaths.from_directory(root / "home")) as daemon,
        launch_chromium() as browser,
    ):
        llm.respond = build_reply
        sillytavern_browser.configure_account(directory / "data/default-user", llm)
        assert "Checked" in run_daemon_command(daemon, "connect", "sillytavern", directory, "--yes")
        # Raise the timeout so that a machine under load does not cause timeout errors.
        connection_path = directory / "plugins/memoryd/connection.json"
        connection_path.write_text(
            json.dumps(json.loads(connection_path.read_bytes()) | {"timeout_seconds": 60})
        )
        with sillytavern_browser.run_sillytavern(directory, url):
            yield SimpleNamespace(directory=directory, url=url, llm=llm, daemon=daemon, browser=browser)


@pytest.fixture(scope="module")
def user(e2e_environment):
    return sillytavern_browser.SillyTavernClient(
        new_page(e2e_environment.browser, e2e_environment.url), e2e_environment.llm
    )


def wait_for_fact(environment, space, word):
    return wait_until(lambda: word in get_fact_texts(environment.daemon, space))


def test_fact_is_injected_in_new_chat(e2e_environment, user):
    space = user.open_character("Aria")
    assert "recalled data" not in user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()
    prompt = user.send_message(QUESTION)
    assert "peanuts" in prompt
    assert "peanuts" in user.read_panel(screenshot_name="sillytavern-injected")
    assert user.capture_prompt(lambda: user.page.click(".last_mes .swipe_right")) == prompt
    user.open_character("Stranger")
    assert "peanuts" not in user.send_message(QUESTION)


def test_second_character_gets_the_allergy_but_not_the_story_secret(e2e_environment, user):
    def toggle_sharing():
        user.page.click("#memoryd_shared")
        user.page.locator("#memoryd_shared:enabled").wait_for()

    question = "What am I allergic to, and where is the amulet hidden?"
    space = user.open_character("Lyra")
    user.read_panel(toggle_sharing, "sillytavern-shared")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()
    user.send_message('*I draw my cloak tight and whisper* "I keep the amulet in the crypt."')
    wait_for_fact(e2e_environment, space, "crypt")
    user.start_chat()
    assert "crypt" in user.send_message(question)

    user.open_character("Moss")
    user.read_panel(toggle_sharing)
    prompt = user.send_message(question)
    assert "peanuts" in prompt
    assert "crypt" not in prompt
    user.read_panel(toggle_sharing)
    assert "peanuts" not in user.send_message("Tell me again, what am I allergic to?")


def test_editing_the_message_withdraws_its_fact(e2e_environment, user):
    space = user.open_character("Bram")
    user.send_message("I live in Lisbon.")
    wait_for_fact(e2e_environment, space, "Lisbon")
    user.edit_message(1, "I live in Oslo.")
    wait_for_fact(e2e_environment, space, "Oslo")
    assert "Lisbon" not in get_fact_texts(e2e_environment.daemon, space)
    user.start_chat()
    prompt = user.send_message("Where do I live?")
    assert "Oslo" in prompt
    assert "Lisbon" not in prompt


def test_start_fresh_toggle_isolates_and_restores_memory(e2e_environment, user):
    space = user.open_character("Cleo")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()

    def toggle_start_fresh():
        user.page.click("#memoryd_fresh")
        user.page.locator("#memoryd_fresh:enabled").wait_for()

    assert f"{space}/Cleo - " in user.read_panel(toggle_start_fresh, "sillytavern-fresh")
    assert "peanuts" not in user.send_message(QUESTION)
    user.read_panel(toggle_start_fresh)
    assert "peanuts" in user.send_message("Tell me again, what am I allergic to?")


def test_branch_recalls_only_messages_before_branch_point(e2e_environment, user):
    space = user.open_character("Dorian")
    user.send_message(ALLERGY)
    user.send_message("I live in Lisbon.")
    wait_for_fact(e2e_environment, space, "Lisbon")
    user.run_slash_command("/branch-create 2")
    user.wait_for_status("branched from")
    user.run_slash_command("/hide 0-2")
    prompt = user.send_message("Where do I live, and what am I allergic to?")
    assert "peanuts" in prompt
    assert "Lisbon" not in prompt


def test_message_outside_context_window_is_recalled(e2e_environment, user):
    space = user.open_character("Edda")
    user.send_message("The brass key is hidden under the third flagstone of the chapel.")
    for day in range(12):
        user.run_slash_command(
            f"/sendas name=Edda Day {day}. " + "Rain fell on the moor and we walked on. " * 50
        )
    user.send_message("Let us rest.")
    wait_until(lambda: not e2e_environment.daemon.get("/v1/status", space=space)["unindexed"])
    prompt = user.send_message("Where is the brass key hidden?")
    assert "Day 0." not in prompt
    assert "third flagstone" in prompt


def test_renaming_chat_and_character_keeps_memory_without_duplicates(e2e_environment, user):
    space = user.open_character("Elm")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.run_slash_command("/renamechat The first evening")
    user.send_message("Good night.")
    user.run_slash_command("/rename-char silent=true chats=true Elmer")
    user.page.wait_for_function("SillyTavern.getContext().name2 === 'Elmer'")
    user.start_chat()
    assert "peanuts" in user.send_message(QUESTION)
    wait_until(lambda: e2e_environment.daemon.get("/v1/status", space=space)["messages"] == 5 + 3)


def test_group_chat_has_separate_space(e2e_environment, user):
    user.create_character("Finn")
    group = user.post("/api/groups/create", name="The party", members=["Finn.png"]).json()
    user.evaluate_script("await st.getCharacters()")
    user.run_slash_command("/go The party")
    user.wait_for_status(space := f"sillytavern/default-user/group-{group['id']}")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()
    assert "peanuts" in user.send_message(QUESTION)


def test_group_secret_reaches_only_the_member_who_was_present(e2e_environment, user):
    own_space = user.open_character("Nell")
    run_daemon_command(
        e2e_environment.daemon, "remember", "Nell hid the map in a well.", "--space", own_space
    )
    user.read_panel(lambda: user.page.check("#memoryd_own_memory"))
    user.create_character("Otto")
    group = user.post("/api/groups/create", name="The crew", members=["Nell.png", "Otto.png"]).json()
    user.evaluate_script("await st.getCharacters()")
    user.run_slash_command("/go The crew")
    user.wait_for_status(space := f"sillytavern/default-user/group-{group['id']}")
    user.run_slash_command("/member-disable Otto")
    user.send_message("I keep the brass key under the third flagstone of the chapel.")
    user.run_slash_command("/member-enable Otto")
    wait_for_fact(e2e_environment, space, "flagstone")
    assert user.evaluate_script("return st.chat.findLast(m => m.is_user).memoryd_audience") == ["Nell"]
    user.run_slash_command("/hide 0-{{lastMessageId}}")

    def ask_member(name):
        user.run_slash_command("/send Where is the brass key, and where is the map hidden?")
        return user.capture_prompt(lambda: user.run_slash_command(f"/trigger await=true {name}"))

    absent_prompt, present_prompt = ask_member("Otto"), ask_member("Nell")
    assert "flagstone" in present_prompt
    assert "in a well" in present_prompt
    assert "flagstone" not in absent_prompt
    assert "in a well" not in absent_prompt


def test_recalled_text_is_not_interpreted_as_html_or_macro(e2e_environment, user):
    space = user.open_character("Gus")
    text = "The password of the vault is <b id=bold>{{setvar::ran::yes}}</b>."
    run_daemon_command(e2e_environment.daemon, "remember", text, "--space", space)
    assert "setvar" in user.send_message("What is the password of the vault?")
    assert "<b id=bold>" in user.read_panel()
    assert user.page.locator("#bold").count() == 0
    assert not user.run_slash_command("/getvar ran")


def test_exported_lorebook_imports_and_activates(e2e_environment, user, tmp_path):
    entry = "The Saltmarsh Bell rings only for the drowned."
    run_daemon_command(
        e2e_environment.daemon,
        "lore",
        "add",
        entry,
        "--key",
        "bell",
        "--title",
        "The Bell",
        "--space",
        "coast",
    )
    run_daemon_command(e2e_environment.daemon, "lore", "export", tmp_path / "Coast.json", "--space", "coast")
    user.open_character("Hana")
    user.page.click("#WI-SP-button .drawer-toggle")
    user.page.set_input_files("#world_import_file", tmp_path / "Coast.json")
    user.page.locator("#world_popup_entries_list .world_entry").wait_for()
    save_screenshot(user.page, "sillytavern-lorebook")
    user.page.click("#WI-SP-button .drawer-toggle")
    user.run_slash_command("/world Coast")
    assert entry not in user.send_message("Good evening.")
    assert entry in user.send_message("I hear a bell.")


def test_memory_is_injected_in_text_completion(e2e_environment, user):
    space = user.open_character("Ivo")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()
    user.run_slash_command("/api generic")
    try:
        user.wait_until_connected()
        assert "peanuts" in user.send_message(QUESTION)
        assert e2e_environment.llm.requests[-1].path == "/v1/completions"
    finally:
        user.run_slash_command("/api custom")


def test_second_account_on_mobile_has_separate_memory(e2e_environment, user):
    space = user.open_character("Juno")
    user.send_message(ALLERGY)
    wait_for_fact(e2e_environment, space, "peanuts")
    assert user.post("/api/users/create", handle="guest", name="Guest").ok
    sillytavern_browser.configure_account(e2e_environment.directory / "data/guest", e2e_environment.llm)
    phone = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
    guest = sillytavern_browser.SillyTavernClient(
        new_page(e2e_environment.browser, e2e_environment.url, **phone), e2e_environment.llm, "guest"
    )
    guest_space = guest.open_character("Juno")
    assert "peanuts" not in guest.send_message(QUESTION)
    guest.send_message("I am allergic to shellfish.")
    wait_for_fact(e2e_environment, guest_space, "shellfish")
    guest.start_chat()
    assert "shellfish" in guest.send_message(QUESTION)
    guest.read_panel(screenshot_name="sillytavern-phone")

    forged_fields = {"handle": "default-user", "space": space, "card": "Juno.png", "chat": "any"}
    reply = guest.post(
        "/api/plugins/memoryd/recall", **forged_fields, messages=[{"role": "user", "content": QUESTION}]
    )
    assert reply.json()["space"] == guest_space
    assert "peanuts" not in reply.text()
    token = json.loads((e2e_environment.directory / "plugins/memoryd/connection.json").read_bytes())["token"]
    assert token not in guest.page.request.get("/plugins/memoryd/connection.json").text()
    guest.page.close()


def test_chat_works_while_daemon_is_down_and_syncs_after_restart(e2e_environment, user):
    space = user.open_character("Kai")
    run_daemon_command(e2e_environment.daemon, "remember", "Robin plays the cello.", "--space", space)
    assert "cello" in user.send_message("What instrument do I play?")
    e2e_environment.daemon.__exit__()
    try:
        assert "recalled_memory" not in user.send_message(ALLERGY)
        assert user.evaluate_script("return st.chat.at(-1).mes") == "I see."
        assert "does not answer" in user.read_panel(screenshot_name="sillytavern-daemon-down")
    finally:
        e2e_environment.daemon.__enter__()
    # The restarted daemon has a new port; the running plugin rereads connection.json.
    run_daemon_command(e2e_environment.daemon, "connect", "sillytavern", e2e_environment.directory)
    wait_for_fact(e2e_environment, space, "peanuts")
    user.start_chat()
    assert "peanuts" in user.send_message(QUESTION)
