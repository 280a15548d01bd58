"""Text that a frontend sends with the user's role, recognised by its structure."""

import re

from memoryd.core.markup import BlockFormat, find_markup, remove_blocks

_CONTEXT_TAGS = (
    "attached_files",
    "attached_knowledge",
    "system[-_]reminder",
    "environment_details",
)
# A frontend starts a block on a new line or directly after another tag, and always closes it.
_CONTEXT_FORMATS = tuple(
    BlockFormat(rf"(?:^[ \t]{{0,8}}|(?<=>))<{tag}(?:\s[^<>\n]{{0,200}})?>", f"</{tag}>")
    for tag in _CONTEXT_TAGS
)
# An administrator can rewrite Open WebUI's retrieval template, but not its <source> elements.
_RETRIEVAL_START = (
    r'<context>\s*<source id="|^<source id="\d+"[^\n>]{0,500} (?:name|resource-type)="'
    r'|^<[\w-]+>\n<source id="\d+"'
)
_RETRIEVAL_END = re.compile(r"</source>(?P<wrapper>\s*</[\w-]+>)?")
_QUERY = re.compile(r"<user_query>(.*)</user_query>(.*)", re.DOTALL)
_CODE_INTERPRETER = r"^#### Code Interpreter\n\n[^\n]{0,200}<code_interpreter "
_APPENDED_INSTRUCTION = r"^\[(?:Write the next reply only as|Continue (?:your last|the following) message)"
_SUBAGENT_REPORT = re.compile(r"^Subagent chat: \S+\nStatus: .*\n--- RESULT ---$", re.MULTILINE)

_TRANSCRIPT_FORMATS = (BlockFormat("^<chat_history>", "</chat_history>"),)
_LABEL = r"""["']?\w[\w-]{0,30}["']?"""
_LABEL_LIST = re.compile(
    rf"(?:[:：(\[]|\b(?:as|into|of)\b)\s{{0,4}}(?:[-*] )?"
    rf"({_LABEL}(?:(?:,? or | ?[,|，、] ?|\n[-*] ){_LABEL}){{2,}})[ \t]*(?:[.。)\]\r]|$)",
    re.MULTILINE,
)
_CLASSIFICATION = re.compile(
    r"\bclassif|\b(?:one|single) (?:word|label)\b|\bone of the following\b", re.IGNORECASE
)
_JSON_LABEL = re.compile(r'\{\s*"\w+"\s*:\s*"([\w-]+)"\s*\}')


def _remove_retrieval_template(text: str) -> str:
    """The template precedes the user's message. Older templates also repeat it in <user_query>."""
    if find_markup(_RETRIEVAL_START, text):
        matches = list(_RETRIEVAL_END.finditer(text))
        ends = [match.end() for match in matches]
        wrapped_ends = [match.end() for match in matches if match["wrapper"]]
        remaining_text = text[(wrapped_ends or ends or [0])[-1] :]
    elif text.startswith("### Task:") and find_markup("^<context>", text):
        remaining_text = text.rpartition("</context>")[2].strip() or text
    else:
        return text
    if query := _QUERY.match(remaining_text.lstrip()):
        remaining_text = query[2] if query[1].strip() and query[2].strip() == query[1].strip() else query[1]
    return remaining_text.lstrip()


def extract_user_text(text: str) -> str:
    """A user message without the documents, reminders and instructions that a frontend added."""
    if _SUBAGENT_REPORT.search(text):
        return ""
    if "<" in text:
        text = remove_blocks(_remove_retrieval_template(text), _CONTEXT_FORMATS, closed_only=True)
    has_suffix = "[" in text or "<code_interpreter " in text
    suffix = find_markup(f"{_APPENDED_INSTRUCTION}|{_CODE_INTERPRETER}", text) if has_suffix else None
    return text[: suffix.start()] if suffix else text


def embeds_transcript(text: str) -> bool:
    """Whether `text` contains a conversation as data, in <chat_history> or as lines with role prefixes."""
    if remove_blocks(text, _TRANSCRIPT_FORMATS, closed_only=True) != text:
        return True
    return all(find_markup(f"^{role}: ", text) for role in ("user", "assistant"))


def is_classifier_prompt(text: str) -> bool:
    """Whether the last paragraphs of `text` ask for one label out of a list."""
    ending = "\n\n".join(text.rstrip().split("\n\n")[-2:])
    return bool(_CLASSIFICATION.search(ending) and _LABEL_LIST.search(ending))


def is_listed_label(reply: str, instruction: str) -> bool:
    """Whether `reply` is only one item of a list in `instruction`, which holds in any language."""
    as_json = _JSON_LABEL.fullmatch(reply.strip())
    label = (as_json[1] if as_json else reply).strip(" \n\"'*.").casefold()
    lists = _LABEL_LIST.findall(instruction.casefold()) if re.fullmatch(_LABEL, label) else []
    return any(label in re.findall(r"\w[\w-]*", labels) for labels in lists)
