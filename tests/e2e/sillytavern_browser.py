"""Installation of SillyTavern from npm, and a browser client for its page."""

import json
import shutil
import subprocess

import yaml

from tests.e2e.frontends import CACHE_DIRECTORY, run_server, save_screenshot

VERSION = "1.19.0"


def install_sillytavern(directory, port):
    """Install a fresh copy in `directory`, with the layout of a git checkout. The npm download is cached."""
    package_directory = CACHE_DIRECTORY / f"sillytavern-{VERSION}"
    if not (package_directory / "package-lock.json").exists():
        package_directory.mkdir(parents=True, exist_ok=True)
        options = ["--prefix", package_directory, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", f"sillytavern@{VERSION}", *options], check=True)
    shutil.copytree(package_directory / "node_modules/sillytavern", directory)
    (directory.parent / "node_modules").symlink_to(package_directory / "node_modules")
    config = yaml.safe_load((directory / "default/config.yaml").read_bytes())
    config |= dict.fromkeys(
        ("whitelistDockerHosts", "enableDownloadableTokenizers", "enableServerPluginsAutoUpdate"), False
    )
    config |= {"port": port, "enableUserAccounts": True}
    config["browserLaunch"]["enabled"] = False
    config["extensions"]["autoUpdate"] = config["extensions"]["models"]["autoDownload"] = False
    (directory / "config.yaml").write_text(yaml.safe_dump(config))


def run_sillytavern(directory, url):
    return run_server(["node", "server.js"], url, directory)


def configure_account(account_directory, llm):
    """Skip the first-run dialog and set `llm` as the account's chat completion and text completion server."""
    settings = json.loads((account_directory / "settings.json").read_bytes())
    settings |= {"firstRun": False, "username": "Robin", "main_api": "openai", "max_context": 4096}
    settings["oai_settings"] |= {
        "chat_completion_source": "custom",
        "custom_url": llm.url,
        "custom_model": "scripted",
        "openai_max_context": 4096,
    }
    settings["textgenerationwebui_settings"] |= {
        "type": "generic",
        "server_urls": {"generic": llm.url},
        "generic_model": "scripted",
    }
    settings["power_user"] |= {"auto_connect": True, "tokenizer": 1}
    (account_directory / "settings.json").write_text(json.dumps(settings))


class SillyTavernClient:
    def __init__(self, page, llm, handle="default-user"):
        self.page, self.llm, self.handle = page, llm, handle
        csrf = {"X-CSRF-Token": page.request.get("/csrf-token").json()["token"]}
        assert page.request.post("/api/users/login", data={"handle": handle}, headers=csrf).ok
        page.goto("/")
        page.locator("#memoryd").wait_for(state="attached")
        page.locator("#preloader").wait_for(state="detached")
        self.wait_until_connected()

    def wait_until_connected(self):
        self.page.wait_for_function("SillyTavern.getContext().onlineStatus !== 'no_connection'")

    def evaluate_script(self, code, argument=None):
        """Run the JavaScript `code` in the page.

        SillyTavern's context is in `st`, and `argument` is in scope.
        """
        return self.page.evaluate(
            f"async argument => {{ const st = SillyTavern.getContext(); {code} }}", argument
        )

    def post(self, path, **body):
        headers = self.evaluate_script("return st.getRequestHeaders()")
        return self.page.request.post(path, data=body, headers=headers)

    def run_slash_command(self, text):
        """Run the slash command `text` and return its output."""
        return self.evaluate_script("return (await st.executeSlashCommandsWithOptions(argument)).pipe", text)

    def create_character(self, name):
        assert self.post("/api/characters/create", ch_name=name, first_mes="Well met, traveller.").ok
        self.evaluate_script("await st.getCharacters()")

    def open_character(self, name):
        """Create the character `name`, open a chat with it, and return its space."""
        self.create_character(name)
        self.run_slash_command(f"/go {name}")
        space = f"sillytavern/{self.handle}/{name}"
        self.wait_for_status(space)
        return space

    def wait_for_status(self, text):
        self.page.locator("#memoryd_status", has_text=text).wait_for(state="attached")

    def send_message(self, text):
        """Send `text` and return the prompt that the LLM received, as one string."""
        self.page.fill("#send_textarea", text)
        return self.capture_prompt(lambda: self.page.click("#send_but"))

    def capture_prompt(self, action):
        """Call `action`, wait for the generation that it starts, and return the prompt as one string."""
        request_count = len(self.llm.requests)
        with self.page.expect_response("**/generate"):
            action()
        self.page.locator("#mes_stop").wait_for(state="hidden")
        self.page.locator("#send_but").wait_for()
        self.evaluate_script("await st.saveChat()")
        body = self.llm.requests[request_count].body
        return body.get("prompt") or "\n".join(message["content"] for message in body["messages"])

    def start_chat(self):
        self.run_slash_command("/newchat")
        self.page.wait_for_function("SillyTavern.getContext().chat.length <= 2")

    def edit_message(self, index, text):
        message = self.page.locator(f'#chat .mes[mesid="{index}"]')
        message.locator(".mes_edit").click()
        message.locator(".edit_textarea").fill(text)
        message.locator(".mes_edit_done").click()
        message.locator(".mes_text", has_text=text).wait_for()
        # Under load, SillyTavern skips a save that overlaps another, so save again.
        self.evaluate_script("await st.saveChat()")

    def read_panel(self, action=lambda: None, screenshot_name=None):
        """Open memoryd's drawer, call `action`, and return the drawer's text."""
        self.page.click("#extensions-settings-button .drawer-toggle")
        if not self.page.locator("#memoryd_status").is_visible():
            self.page.click("#memoryd .inline-drawer-toggle")
            self.page.wait_for_function("!$('#memoryd *').is(':animated')")
        action()
        self.page.locator("#memoryd").scroll_into_view_if_needed()
        if screenshot_name:
            save_screenshot(self.page, screenshot_name)
        text = self.page.inner_text("#memoryd")
        self.page.click("#extensions-settings-button .drawer-toggle")
        return text
