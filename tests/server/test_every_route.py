"""Tests of every route, proxy and page included, with another user's token, no token and generated input."""

import os
import re
from contextlib import suppress

import pytest
import schemathesis
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from hypothesis import Phase, given, settings
from hypothesis.errors import Unsatisfiable

from memoryd.formats.entry import LorebookEntry
from memoryd.server.app import create_app
from memoryd.store.system import tokens
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, build_llm_response, execute_sql
from tests.helpers.processes import TOKEN

MAX_EXAMPLES = 60 if os.environ.get("SOAK") else 4
PRIVATE_TEXT = "Zanzibar"
PUBLIC_PATHS = {"/healthz", "/ui/login", "/ui/style.css", "/ui/icon.svg"}
# These routes are not specific to a space and return only what the token can access.
SCOPE_FILTERED_PATHS = {"/openapi.json", "/v1/models", "/v1/spaces"}
MESSAGES = [{"role": "user", "content": "Where is my city?"}]


@pytest.fixture
def app(open_memory, llm, tmp_path):
    llm.respond = lambda request: build_llm_response(request) if request.name else "A reply."
    for directory in ("chats/victim", "characters"):
        (tmp_path / "data/victim" / directory).mkdir(parents=True)
    (tmp_path / "data/victim/settings.json").write_text("{}")
    source_settings = {"kind": "sillytavern", "path": tmp_path / "data"}
    memory = open_memory(llm={"base_url": llm.url}, sources={"sillytavern": source_settings})
    add_messages(memory, f"My city is {PRIVATE_TEXT}", space="victim")
    memory.consolidation.compact_spaces()
    return create_app(memory, [TOKEN])


def build_example_value(schema, spec, space, resource_id):
    """Return a minimal valid value for `schema`, so that only authorization can reject the request."""
    if "$ref" in schema:
        return build_example_value(
            spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]], spec, space, resource_id
        )
    if "anyOf" in schema:
        return build_example_value(schema["anyOf"][0], spec, space, resource_id)
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        fields = schema.get("properties", {})
        body = {
            name: build_example_value(fields[name], spec, space, resource_id)
            for name in schema.get("required", [])
        }
        if "everything" in fields:
            selection = {"everything": True} if space == "victim" else {"ids": [resource_id]}
            return {"space": space, "confirm": True, **selection}
        field_values = {
            "messages": MESSAGES,
            "space": space,
            "card": f"{space}.png",
            "run_id": 1,
            "pinned": True,
        }
        return body | {
            name: field_values[name] for name in field_values if name in fields and body.get(name) != []
        }
    return {"array": [], "integer": resource_id, "boolean": True}.get(schema.get("type"), space)


def generate_requests(space, app, resource_id=1):
    """Yield (path template, request arguments) for each route and method of `app`, addressed to `space`."""
    spec = app.openapi()
    for route in iter_route_contexts(app.routes):
        for method in route.methods - {"HEAD"}:
            operation = spec["paths"].get(route.path_format, {}).get(method.lower(), {})
            schema = (
                operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            )
            body = build_example_value(schema, spec, space, resource_id) if schema else None
            if route.path_format.endswith("/chat/completions"):
                body = {"model": "scripted", "messages": MESSAGES, "memoryd_space": space}
            path = re.sub(r"{\w+}", str(resource_id), route.path_format.replace("{space}", space))
            params = {"space": space, "name": "x"}
            if operation:
                declared_names = {
                    parameter["name"]
                    for parameter in operation.get("parameters", [])
                    if parameter["in"] == "query"
                }
                params = {name: value for name, value in params.items() if name in declared_names}
            yield route.path_format, {"method": method, "url": path, "params": params, "json": body}


def test_every_non_proxy_route_rejects_and_names_unknown_fields_and_parameters(app):
    spec, checked_paths = app.openapi(), set()
    with TestClient(app, base_url="http://localhost", headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        for path, request in generate_requests("victim", app):
            operation = spec["paths"].get(path, {}).get(request["method"].lower())
            if not operation or path == "/healthz" or "proxy" in operation.get("tags", ()):
                continue
            checked_paths.add(path)
            variants = [{"params": request["params"] | {"spcae": "x"}}]
            if path != "/v1/lore/import":  # its body is a file
                variants.append({"json": (request["json"] or {}) | {"spcae": "x"}})
            for variant in variants:
                response = client.request(**request | variant)
                assert response.status_code == 422, (
                    path,
                    response.text,
                )
                assert "'spcae'" in response.text, (
                    path,
                    response.text,
                )
    assert {"/v1/facts", "/v1/backlog", "/v1/sources/reload", "/metrics"} <= checked_paths


def test_every_nested_request_model_forbids_unknown_fields(api):
    spec = api.app.openapi()
    pending = [operation.get("requestBody") for path in spec["paths"].values() for operation in path.values()]
    models = {}
    while pending:
        for name in set(re.findall(r"#/components/schemas/([\w-]+)", str(pending.pop()))) - models.keys():
            models[name] = spec["components"]["schemas"][name]
            pending.append(models[name])
    assert "NewMessage" in models
    assert [
        name
        for name, model in models.items()
        if "properties" in model and model.get("additionalProperties", True)
    ] == []


def test_every_route_rejects_missing_or_out_of_scope_token(app, llm):
    memory = app.state.memory
    with get_database(memory).transaction() as session:
        other_token = tokens.create_token(session, "other", ["other"])
    tables = ("message", "memo", "token", "forget_mark", "run")
    before = [execute_sql(memory, f"SELECT * FROM {table}") for table in tables]
    llm.requests.clear()
    requests = list(generate_requests("victim", app))
    assert {"/v1/recall", "/ui/facts", "/v1/chat/completions"} <= {path for path, _ in requests}
    with TestClient(app, base_url="http://localhost", follow_redirects=False) as client:
        for path, request in requests:
            for token in (None, other_token):
                headers = {"Origin": "http://localhost"} | (
                    {"Authorization": f"Bearer {token}"} if token else {}
                )
                response = client.request(**request, headers=headers)
                assert PRIVATE_TEXT not in response.text, path
                if path == "/" or path.startswith("/ui"):
                    assert path in PUBLIC_PATHS or response.status_code in (302, 303, 307, 401, 403), path
                elif token and path in SCOPE_FILTERED_PATHS and request["method"] == "GET":
                    assert response.status_code == 200, path
                    assert "victim" not in response.text, path
                elif path not in PUBLIC_PATHS:
                    assert response.status_code == (403 if token else 401), (path, response.text)
        assert (
            PRIVATE_TEXT
            in client.get("/v1/facts?space=victim", headers={"Authorization": f"Bearer {TOKEN}"}).text
        )
    assert [execute_sql(memory, f"SELECT * FROM {table}") for table in tables] == before
    assert llm.requests == []


def test_every_route_rejects_ids_from_another_space(app):
    memory = app.state.memory
    memory.lorebooks.add_entry("victim", LorebookEntry(keys=["city"], text=f"{PRIVATE_TEXT} is an island."))
    add_messages(memory, "Hello.", space="other")
    with get_database(memory).transaction() as session:
        headers = {"Authorization": f"Bearer {tokens.create_token(session, 'other', ['other'])}"}
    victim_queries = [f"SELECT * FROM {table} WHERE space = 'victim'" for table in ("turn", "memo", "run")]
    before = [execute_sql(memory, query) for query in victim_queries]
    with TestClient(app, base_url="http://localhost", headers=headers, follow_redirects=False) as client:
        for (victim_memo_id,) in execute_sql(memory, "SELECT id FROM memo"):
            for path, request in generate_requests("other", app, victim_memo_id):
                response = client.request(**request)
                assert PRIVATE_TEXT not in response.text, path
                if "_id}" in path and path.startswith("/v1"):
                    assert response.status_code == 404, (path, response.text)
    assert [execute_sql(memory, query) for query in victim_queries] == before


def test_generated_requests_never_crash_a_route(app):
    schema = schemathesis.openapi.from_dict(app.openapi())
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with TestClient(app, base_url="http://localhost", headers=headers) as client:
        for operation in (result.ok() for result in schema.get_all_operations()):
            for mode in schemathesis.GenerationMode:

                @settings(max_examples=MAX_EXAMPLES, phases=[Phase.generate])
                @given(operation.as_strategy(generation_mode=mode))
                def assert_no_server_error(case):
                    request = case.as_transport_kwargs(base_url="http://localhost")
                    body = (
                        {"content": request["data"]} if "data" in request else {"json": request.get("json")}
                    )
                    response = client.request(
                        request["method"], request["url"], params=request["params"], **body
                    )
                    assert response.status_code != 500

                with suppress(Unsatisfiable):  # a route without input has no invalid form
                    assert_no_server_error()
