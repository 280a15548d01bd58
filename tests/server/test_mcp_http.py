"""MCP over streamable HTTP, tested through the MCP SDK client."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from memoryd.core.space_names import get_user_space
from tests.helpers.processes import TOKEN

LIST_TOOLS_REQUEST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@asynccontextmanager
async def connect_client(url, token, mode="auto", headers=None):
    headers = {"Authorization": f"Bearer {token}"} | (headers or {})
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http_client,
        Client(streamable_http_client(url, http_client=http_client), mode=mode) as client,
    ):
        yield client


async def recall_texts(client, query):
    result = await client.call_tool("recall", {"query": query})
    return [hit["text"] for hit in result.structured_content["result"]]


def call_tool(api, path, token, name, arguments, **headers):
    request = LIST_TOOLS_REQUEST | {"method": "tools/call", "params": {"name": name, "arguments": arguments}}
    return api.post(path, json=request, headers={"Authorization": f"Bearer {token}", **headers})


def create_token(api, **scope):
    return api.post("/v1/tokens", json={"name": "client", **scope}).json()["token"]


def test_sdk_clients_of_both_protocol_versions_share_a_daemon_without_sharing_spaces(start_daemon):
    daemon = start_daemon(SERVER__ALLOWED_HOSTS='["memoryd"]')
    token = daemon.post("/v1/tokens", name="client", spaces=["aria"])["token"]

    async def call_tools():
        async with (
            connect_client(f"{daemon.url}/mcp", token, "legacy", {"Host": "memoryd:8765"}) as aria,
            connect_client(f"{daemon.url}/spaces/story/%E7%8C%AB/mcp", TOKEN) as story,
        ):
            tool_names = {tool.name for tool in (await aria.list_tools()).tools}
            assert tool_names == {"recall", "profile", "remember", "withdraw"}
            await aria.call_tool("remember", {"text": "Has a cat called Miso."})
            await story.call_tool("remember", {"text": "Has a cat called Tofu."})
            # More calls than the 40 threads of the routes' pool.
            results = await asyncio.gather(*(recall_texts(client, "cat") for client in (aria, story) * 22))
            assert results == [["Has a cat called Miso."], ["Has a cat called Tofu."]] * 22
            (story_fact,) = daemon.get("/v1/facts", space="story/猫")["facts"]
            assert story_fact["origin"] == "agent"
            result = await aria.call_tool("withdraw", {"fact_id": story_fact["id"]})
            assert result.is_error
            assert "holds nothing" in result.content[0].text
            assert (await story.call_tool("recall", {"query": ["Miso"]})).is_error

    asyncio.run(call_tools())
    assert "Miso" not in daemon.log.read_text()


@pytest.mark.parametrize(
    ("path", "headers", "expected_space"),
    [
        ("/mcp", {}, "default"),
        ("/mcp", {"X-Memoryd-Space": "notes"}, "notes"),
        ("/spaces/aria/mcp", {"X-Memoryd-Space": "notes"}, "aria"),
        ("/spaces/aria/mcp", {"X-Memoryd-User": "ann"}, get_user_space("aria", "ann")),
    ],
)
def test_path_and_headers_select_the_space(api, memory, path, headers, expected_space):
    token = create_token(api, spaces=["default", "aria", "notes"])
    call_tool(api, path, token, "remember", {"text": "Likes tea."}, **headers).raise_for_status()
    assert [
        fact["text"] for fact in api.get("/v1/facts", params={"space": expected_space}).json()["facts"]
    ] == ["Likes tea."]
    memory.editor.add_profile_line(expected_space, "Lives in Porto.")
    assert "Porto" in call_tool(api, path, token, "profile", {}, **headers).text


def test_token_scope_blank_space_and_revocation_are_checked_on_every_request(api):
    token = create_token(api, spaces=["aria"])

    def get_status_code(path):
        return call_tool(api, path, token, "profile", {}).status_code

    assert get_status_code("/spaces/aria/mcp") == 200
    assert get_status_code("/spaces/other/mcp") == 403
    assert get_status_code("/spaces//mcp") == get_status_code("/spaces/{{char}}/mcp") == 400
    assert api.get("/mcp").status_code == 405  # the protocol's status for a server without an event stream
    api.delete("/v1/tokens/client").raise_for_status()
    assert get_status_code("/spaces/aria/mcp") == 401


def test_daemon_modules_do_not_import_the_sdk():
    program = "import sys, memoryd.daemon.process, memoryd.server.routes.mcp; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "fastapi" in module_names
    assert not {"mcp", "mcp_types"} & set(module_names)


def test_recall_filters_by_since_and_until(api):
    messages = [
        {"role": "user", "content": f"I baked loaf {day}", "created_at": f"2026-06-0{day}T12:00:00"}
        for day in (1, 2, 3)
    ]
    api.post("/v1/messages", json={"messages": messages}).raise_for_status()

    def call_recall(**period):
        arguments = {"query": "baked"} | period
        return call_tool(api, "/mcp", TOKEN, "recall", arguments, Accept="application/json").json()["result"]

    def list_days(**period):
        return sorted(hit["text"][-1] for hit in call_recall(**period)["structuredContent"]["result"])

    assert list_days(since="2026-06-02") == ["2", "3"]
    assert list_days(until="2026-06-02") == ["1", "2"]
    result = call_recall(since="2026-06-03", until="2026-06-01")
    assert result["isError"]
    assert "later than until" in result["content"][0]["text"]
