"""The formats in which models write reasoning into a reply."""

import re

from memoryd.core.markup import BlockFormat, remove_blocks


def _build_tag_format(name: str, *, leading_only: bool = False, may_be_unopened: bool = False) -> BlockFormat:
    opening = rf"<{name}(?:\s[^<>\n]{{0,200}})?>"
    return BlockFormat(opening, f"</{name}>", leading_only, may_be_unopened=may_be_unopened)


_HARMONY_HEADER = r"(?:<\|start\|>assistant)?<\|channel\|>"
_FORMATS = (
    _build_tag_format(r"(?:\w{1,12}:)?think", may_be_unopened=True),  # also <seed:think>
    _build_tag_format("thinking", may_be_unopened=True),
    _build_tag_format("reasoning", may_be_unopened=True),
    _build_tag_format("thoughts?", may_be_unopened=True),
    _build_tag_format("reason", leading_only=True),  # elsewhere it is a common XML element
    BlockFormat(r"\[THINK\]", r"\[/THINK\]", may_be_unopened=True),  # Mistral
    BlockFormat("◁think▷", "◁/think▷", may_be_unopened=True),  # Kimi
    BlockFormat(r"<\|channel>thought", r"<channel\|>", may_be_unopened=True),  # Gemma
    BlockFormat(
        rf"{_HARMONY_HEADER}analysis<\|message\|>", r"<\|channel\|>final<\|message\|>", may_be_unopened=True
    ),
    BlockFormat(r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>", may_be_unopened=True),
    BlockFormat(r"<\|START_THINKING\|>", r"<\|END_THINKING\|>", may_be_unopened=True),  # Cohere
    # Open WebUI before 0.10 embeds tool output in the same way.
    BlockFormat(
        r'<details\s(?:[^<>]{0,200}\s)?type="(?:reasoning|tool_calls|code_interpreter)"',
        "</details>",
        may_be_unclosed=True,
    ),
)
_ANSWER_DELIMITERS = re.compile(
    r"\A\s*<\|(?:begin_of_solution|START_RESPONSE)\|>|<\|(?:end_of_solution|END_RESPONSE|return|end)\|>\s*\Z"
)


def strip_reasoning(reply: str) -> str:
    """Return a model's `reply` without its reasoning, preserving whitespace around the remaining text."""
    answer = remove_blocks(reply, _FORMATS)
    return answer if answer == reply else _ANSWER_DELIMITERS.sub("", answer)
