"""The `init` command."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from memoryd.cli.client import get_daemon_address
from memoryd.cli.output import YesOption, print_line
from memoryd.core.errors import InvalidInputError, JobFailedError, describe_missing_extra
from memoryd.core.paths import HomePaths, get_bundled_directory, write_private_file
from memoryd.core.validation import get_first_error

if TYPE_CHECKING:
    from tomlkit import TOMLDocument

_ENDPOINT_HELP = """\
Which OpenAI-compatible endpoint should extract facts? For example:
  http://127.0.0.1:8080/v1 (llama.cpp)     http://127.0.0.1:11434/v1 (Ollama)
  http://127.0.0.1:5001/v1 (KoboldCpp)     https://api.openai.com/v1
Answer `none` for the built-in extractor, which needs no LLM."""


def _verify_endpoint(endpoint: dict[str, str], home: HomePaths) -> dict[str, str]:
    from pydantic import ValidationError

    from memoryd.core.config import LlmSettings, load_settings
    from memoryd.learn.endpoint_check import run_trial_cases

    other_settings = load_settings(home).llm.model_dump(exclude={"base_url", "model", "api_key"})
    try:
        settings = LlmSettings.model_validate(other_settings | endpoint)
        print_line("Trying it…")
        result = run_trial_cases(settings)
    except ValidationError as error:
        raise InvalidInputError(f"Bad endpoint: {get_first_error(error.errors()).reason}.") from None
    except JobFailedError as error:
        raise JobFailedError(f"{error} Nothing was written.") from None
    print_line(result.format_summary())
    return endpoint


def init_config(
    base_url: Annotated[str | None, typer.Option(help="The LLM endpoint, or `none`.")] = None,
    model: Annotated[str | None, typer.Option(help="Needed if the endpoint lists several.")] = None,
    languages: Annotated[str | None, typer.Option(help="That you chat in, such as en,de.")] = None,
    yes: YesOption = False,
) -> None:
    """Ask for the LLM endpoint and your languages, try the endpoint, and write the config."""
    from memoryd.core.config import edit_config, load_settings
    from memoryd.recall.index.languages import LANGUAGES, get_embedding_settings, get_languages

    home = HomePaths.from_environment()
    current_settings = load_settings(home)

    def prompt_for_value(question: str, provided: str | None, default: str, hidden: bool = False) -> str:
        if provided is not None or yes:
            return (default if provided is None else provided).strip()
        return str(
            typer.prompt(
                question,
                default,
                hide_input=hidden and sys.stdin.isatty(),
                show_default=bool(default) and not hidden,
            )
        ).strip()

    if base_url is None and not yes:
        print_line(_ENDPOINT_HELP)
    url, endpoint = prompt_for_value("Endpoint", base_url, current_settings.llm.base_url or "none"), {}
    if url.lower() not in ("", "none"):
        # A key is never sent to another endpoint than the one it was given for.
        is_same_endpoint = url.rstrip("/") == current_settings.llm.base_url
        key = (
            current_settings.llm.api_key.get_secret_value()
            if current_settings.llm.api_key and (is_same_endpoint or not current_settings.llm.base_url)
            else ""
        )
        answers = {
            "base_url": url,
            "api_key": prompt_for_value("API key (Enter for none, or to keep it)", None, key, hidden=True),
            "model": prompt_for_value(
                "Model (Enter if it serves only one)",
                model,
                (is_same_endpoint and current_settings.llm.model) or "",
            ),
        }
        endpoint = _verify_endpoint({name: value for name, value in answers.items() if value}, home)
    answer = prompt_for_value(
        f"Languages you chat in ({' '.join(LANGUAGES)})", languages, ",".join(current_settings.languages)
    )
    language_codes = answer.lower().replace(",", " ").split() or current_settings.languages
    get_languages(language_codes)

    def update_config(config: TOMLDocument) -> None:
        config["languages"] = language_codes
        llm, embedding = config.setdefault("llm", {}), config.setdefault("embedding", {})
        for name in ("base_url", "model", "api_key"):
            llm.pop(name, None)
        llm.update(endpoint)
        default_embedding = get_embedding_settings(current_settings.languages)
        configured_embedding = {name: embedding[name] for name in ("backend", "model") if name in embedding}
        if configured_embedding in ({}, default_embedding):
            for name in default_embedding:
                embedding.pop(name, None)
            embedding.update(get_embedding_settings(language_codes))

    if not home.config_path.exists():
        write_private_file(
            home.config_path, (get_bundled_directory("config") / "config.toml").read_text("utf-8")
        )
    backend = edit_config(home, update_config).embedding.backend
    if backend == "sentence-transformers" and not find_spec("sentence_transformers"):
        print_line(describe_missing_extra("sentence-transformers"))
    print_line(
        f"Wrote {home.config_path}. "
        + ("Restart the daemon to use it." if get_daemon_address() else "Start with `memoryd run`.")
    )
    if endpoint and not current_settings.llm.base_url and home.database_path.exists():
        print_line("`memoryd redo` has the LLM redo what the built-in extractor handled.")
