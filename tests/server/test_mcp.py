"""The `memoryd mcp` process, tested through the MCP SDK client."""

import asyncio
import os

from mcp import Client, StdioServerParameters

from memoryd.core.types import MemoOrigin, Message
from tests.helpers.processes import MEMORYD_COMMAND


def run_mcp_session(scenario):
    async def connect_and_run():
        arguments = [*MEMORYD_COMMAND[1:], "mcp", "--space", "aria"]
        server = StdioServerParameters(command=MEMORYD_COMMAND[0], args=arguments, env=dict(os.environ))
        async with Client(server) as client:
            await scenario(client)

    asyncio.run(connect_and_run())


def test_mcp_client_reads_and_adds_facts_but_cannot_act_as_user(memory):
    user_fact = memory.editor.add_fact("aria", "I am allergic to peanuts.")
    pinned_fact = memory.editor.add_fact("aria", "Likes tea.", origin=MemoOrigin.AGENT)
    memory.editor.set_pinned("aria", pinned_fact.id)
    other_space_fact = memory.editor.add_fact("other", "Has a cat called Tofu.", origin=MemoOrigin.AGENT)
    memory.editor.add_profile_line("aria", "Lives in Porto.")
    memory.ingestion.add_messages(
        "aria", "main", [Message("user", "The cat flap's password is hunter2hunter2")]
    )

    async def call_tools(client):
        tools = (await client.list_tools()).tools
        assert {tool.name for tool in tools} == {"recall", "profile", "remember", "withdraw"}
        assert [tool.name for tool in tools if tool.annotations.destructive_hint] == ["withdraw"]
        assert "Porto" in (await client.call_tool("profile")).content[0].text

        await client.call_tool(
            "remember", {"text": "Has a cat called Miso.", "pinned": True, "origin": "user"}
        )
        hits = (await client.call_tool("recall", {"query": "cat"})).structured_content["result"]
        (fact,) = [hit for hit in hits if "called" in hit["text"]]
        (message,) = [hit for hit in hits if hit["kind"] == "message"]
        assert message["fact_id"] is None
        assert "hunter2" not in message["text"]
        stored_fact = memory.queries.get_memo_detail("aria", fact["fact_id"])
        assert stored_fact.text == "Has a cat called Miso."
        assert stored_fact.origin == "agent"
        assert stored_fact.pinned is False

        assert not (await client.call_tool("withdraw", {"fact_id": stored_fact.id})).is_error
        withdrawn_fact = memory.queries.get_memo_detail("aria", stored_fact.id)
        assert (withdrawn_fact.text, withdrawn_fact.status) == (stored_fact.text, "withdrawn")
        for memo, expected_error in (
            (user_fact, "Only the user"),
            (pinned_fact, "Only the user"),
            (other_space_fact, "holds nothing"),
        ):
            result = await client.call_tool("withdraw", {"fact_id": memo.id})
            assert result.is_error
            assert expected_error in result.content[0].text
            assert memory.queries.get_memo_detail(memo.space, memo.id).status == "current"
        assert "limit" in (await client.call_tool("remember", {"text": "long " * 100})).content[0].text

    run_mcp_session(call_tools)
