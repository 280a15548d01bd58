"""Settings: `config.toml`, overridden by `MEMORYD_*` variables. config/config.toml explains each one."""

import os
import tomllib
from collections.abc import Callable
from datetime import time
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import tomlkit
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError
from tzlocal import get_localzone

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.core.paths import HomePaths, write_private_file
from memoryd.core.validation import get_first_error

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MIN_CONTEXT_TOKENS = 2048


def _validate_http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write the whole address, such as http://127.0.0.1:8080/v1")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_validate_http_url)]


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class EndpointSettings(SettingsSection):
    base_url: Url | None = None
    model: str | None = None
    api_key: SecretStr | None = None


class LlmSettings(EndpointSettings):
    context_tokens: int = Field(default=4096, ge=MIN_CONTEXT_TOKENS)
    timeout_seconds: float = Field(default=600, gt=0)
    daily_token_cap: int = Field(default=1_000_000, ge=0)
    shares_gpu: bool | None = None
    extra_body: dict[str, Any] = {}


class EmbeddingSettings(EndpointSettings):
    backend: Literal["onnx", "sentence-transformers", "remote"] = "onnx"
    relevance_floor: float | None = Field(default=None, ge=-1, le=1)


class LearnSettings(SettingsSection):
    idle_seconds: float = Field(default=60, ge=0)
    nightly_at: time = time(2, 0)
    profile_tokens: int = Field(default=240, ge=50)
    recap_tokens: int = Field(default=280, ge=100)
    instructions: str = Field(default="", max_length=limits.INSTRUCTIONS_CHARS)


class RecallSettings(SettingsSection):
    cache_megabytes: int = Field(default=128, ge=1)


class ContextSettings(SettingsSection):
    budget_tokens: int = Field(default=8192, ge=1)
    memory_tokens: int = Field(default=1800, ge=0)
    facts: int | None = Field(default=None, ge=0)
    messages: int | None = Field(default=None, ge=0)


class LoreSettings(SettingsSection):
    scan_depth: int = Field(default=2, ge=0)
    budget_percent: int = Field(default=25, ge=0, le=100)
    case_sensitive: bool = False
    whole_words: bool = True
    recursive: bool = True


class ProxySettings(SettingsSection):
    base_url: Url | None = None
    api_key: SecretStr | None = None
    context_tokens: int | None = Field(default=None, ge=256)
    recall_timeout_seconds: float = Field(default=2, gt=0)


class ServerSettings(SettingsSection):
    host: str = "127.0.0.1"
    port: int = Field(default=8765, ge=0, le=65535)
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []


class ColumnSettings(SettingsSection):
    """Maps message fields to the column names of an attached table."""

    id: str = "id"
    role: str = "role"
    content: str = "content"
    created_at: str | None = None
    space: str | None = None
    chat: str | None = None
    name: str | None = None
    fact_processed: str | None = None


class SourceSettings(SettingsSection):
    kind: Literal["sillytavern", "table"]
    path: Path | None = None
    url: SecretStr | None = None
    table: str | None = None
    columns: ColumnSettings = ColumnSettings()
    space: str | None = None
    poll_seconds: float = Field(default=5, gt=0)
    on_delete: Literal["keep", "withdraw", "forget"] = "keep"
    share_identity: bool | None = None  # None until `connect sillytavern` has asked
    timezone: ZoneInfo | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MEMORYD_", env_nested_delimiter="__", env_ignore_empty=True)

    token: SecretStr | None = None
    database_url: SecretStr | None = None
    timezone: ZoneInfo | None = None
    languages: list[str] = Field(default=["en"], min_length=1)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    server: ServerSettings = ServerSettings()
    llm: LlmSettings = LlmSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    learn: LearnSettings = LearnSettings()
    recall: RecallSettings = RecallSettings()
    context: ContextSettings = ContextSettings()
    lore: LoreSettings = LoreSettings()
    proxy: ProxySettings = ProxySettings()
    sources: dict[str, SourceSettings] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The file's values are passed as init arguments, and environment variables override them.
        return env_settings, init_settings

    @property
    def zone(self) -> ZoneInfo:
        return self.timezone or get_localzone()


def _read_config_text(home: HomePaths) -> str:
    try:
        return home.config_path.read_text("utf-8-sig") if home.config_path.exists() else ""
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(
            f"Cannot read {home.config_path}: {error}. It must be a readable UTF-8 file."
        ) from None


def _parse_settings(text: str, home: HomePaths) -> Settings:
    try:
        return Settings(**tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{home.config_path} is not valid TOML: {error}.") from None
    except SettingsError as error:
        reason = str(error).partition(" from source")[0]
        raise InvalidInputError(
            f'Bad MEMORYD_* variable: {reason}. Write a list as JSON, such as ["en", "de"].'
        ) from None
    except ValidationError as error:
        first_error = get_first_error(error.errors())
        parts = first_error.location
        reason = "no such setting" if first_error.type == "extra_forbidden" else first_error.reason
        variable = "MEMORYD_" + "__".join(parts).upper()
        location = variable if variable in os.environ else home.config_path
        raise InvalidInputError(
            f"Bad setting {'.'.join(parts)}: {reason}. Change it in {location}."
        ) from None


def _validate_environment() -> None:
    """Reject a variable with one underscore after its section name, which would be silently ignored."""
    for section, field in Settings.model_fields.items():
        for name in type(field.default).model_fields if isinstance(field.default, SettingsSection) else ():
            if (misspelled_name := f"MEMORYD_{section}_{name}".upper()) in os.environ:
                raise InvalidInputError(
                    f"{misspelled_name} is no setting. Write {f'MEMORYD_{section}__{name}'.upper()}."
                )


def load_settings(home: HomePaths) -> Settings:
    _validate_environment()
    return _parse_settings(_read_config_text(home), home)


def edit_config(home: HomePaths, apply_change: Callable[[tomlkit.TOMLDocument], None]) -> Settings:
    """Call `apply_change` on `config.toml`, preserving comments. An invalid result is not written."""
    load_settings(home)
    document = tomlkit.parse(_read_config_text(home))
    apply_change(document)
    text = tomlkit.dumps(document)
    settings = _parse_settings(text, home)
    write_private_file(home.config_path, text)
    return settings
