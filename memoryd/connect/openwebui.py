"""Installation of the Filter through Open WebUI's administrator API."""

from pathlib import Path
from typing import Any

import httpx

from memoryd.connect.common import CHECK_TIMEOUT_SECONDS
from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.paths import get_bundled_directory
from memoryd.core.text import collapse_whitespace, truncate_text
from memoryd.llm.http import send_direct_request

_FILTER_ID = "memoryd"
_FUNCTIONS_PATH = "/api/v1/functions"
_FILTER_PATH = f"{_FUNCTIONS_PATH}/id/{_FILTER_ID}"
_MIN_VERSION = (0, 11, 2)  # the first to call a Filter's `request`


def get_filter_path() -> Path:
    return get_bundled_directory("integrations") / "open-webui" / "memoryd_filter.py"


class OpenWebUiClient:
    def __init__(self, url: str) -> None:
        self._url = url
        self._headers: dict[str, str] = {}
        version = self._call_api("GET", "/api/version")
        version_parts = str(version.get("version") if isinstance(version, dict) else None).split(".")[:3]
        if not all(part.isdecimal() for part in version_parts[:2]):
            raise InvalidInputError(
                f"{url} is not Open WebUI. Give the address that you open in the browser."
            )
        if tuple(int(part) for part in version_parts if part.isdecimal()) < _MIN_VERSION:
            min_version = ".".join(map(str, _MIN_VERSION))
            raise InvalidInputError(
                f"The Filter needs Open WebUI {min_version} or later. Update it, or use the proxy."
            )

    def sign_in(self, email: str, password: str) -> None:
        self.use_key(
            self._call_api("POST", "/api/v1/auths/signin", {"email": email, "password": password})["token"]
        )

    def use_key(self, key: str) -> None:
        if not (key.isascii() and key.isprintable()):
            raise InvalidInputError("That is not an Open WebUI key. Copy it again from Settings > Account.")
        self._headers = {"Authorization": f"Bearer {key}"}
        if self._call_api("GET", "/api/v1/auths/")["role"] != "admin":
            raise InvalidInputError("Only an administrator of Open WebUI can install a Filter.")

    def install_filter(self) -> dict[str, Any]:
        """Create or update the Filter, and return its valves."""
        function = {
            "id": _FILTER_ID,
            "name": _FILTER_ID,
            "content": get_filter_path().read_text("utf-8"),
            "meta": {"description": "Long-term memory for each account."},
        }
        installed_functions = self._call_api("GET", f"{_FUNCTIONS_PATH}/")
        if any(installed["id"] == _FILTER_ID for installed in installed_functions):
            self._call_api("POST", f"{_FILTER_PATH}/update", function)
        else:
            self._call_api("POST", f"{_FUNCTIONS_PATH}/create", function)
            # Only on creation, since an administrator may later limit it to some models.
            self._call_api("POST", f"{_FILTER_PATH}/toggle/global")
        return self._call_api("GET", f"{_FILTER_PATH}/valves") or {}

    def enable_filter(self, valves: dict[str, Any]) -> None:
        self._call_api("POST", f"{_FILTER_PATH}/valves/update", valves)
        if not self._call_api("GET", _FILTER_PATH)["is_active"]:
            self._call_api("POST", f"{_FILTER_PATH}/toggle")

    def check_filter(self) -> bool:
        """Run the Filter on an empty chat inside Open WebUI. Return False if no model ran it."""
        for model in self._call_api("GET", "/api/models")["data"][:1]:
            chat = {
                "model": model["id"],
                "id": _FILTER_ID,
                "chat_id": f"local:{_FILTER_ID}",
                "session_id": "",
                "messages": [],
            }
            if result := self._call_api("POST", "/api/chat/completed", chat).get(_FILTER_ID):
                if result["problem"]:
                    raise UnavailableError(
                        f"The Filter is installed, but its check failed. {result['problem']}"
                    )
                return True
        return False

    def _call_api(self, method: str, path: str, body: Any = None) -> Any:
        try:
            response = send_direct_request(
                method, self._url + path, json=body, headers=self._headers, timeout=CHECK_TIMEOUT_SECONDS
            )
            response_json = response.json()
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"No answer from Open WebUI at {self._url} ({type(error).__name__})."
            ) from None
        except ValueError:
            raise InvalidInputError(
                f"{self._url} answered {response.status_code}, and not as Open WebUI does."
            ) from None
        if not response.is_success:
            reason = response_json.get("detail") if isinstance(response_json, dict) else None
            detail = truncate_text(collapse_whitespace(str(reason or response.status_code)), 200)
            raise InvalidInputError(f"{self._url} refused {path}: {detail}")
        return response_json
