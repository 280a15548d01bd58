"""The request and response models of `forget`."""

from pydantic import BaseModel

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.input_checks import validate_label


class ErasureTarget(BaseModel):
    """One of: a search, memos and messages by id, a chat, or everything in the space."""

    text: str | None = None
    ids: list[int] = []  # of facts, lore entries, profile lines or summaries
    messages: list[str] = []  # external ids, or else numeric turn ids
    chat: str | None = None  # with `messages`, only restricts their lookup
    everything: bool = False
    keep_replies: bool = False  # keep replies that repeat a forgotten message
    with_replaced: bool = False  # withdraw the facts that would become current again

    @property
    def whole_chat(self) -> str | None:
        return None if self.messages else self.chat

    def validate_fields(self) -> None:
        selectors = (self.text is not None, self.ids or self.messages, self.whole_chat, self.everything)
        if sum(map(bool, selectors)) != 1:
            raise InvalidInputError("Name one thing to forget: a text, ids, a chat or the whole space.")
        if len(self.text or "") > limits.QUERY_CHARS:
            raise TooLargeError(f"The text is over the limit of {limits.QUERY_CHARS:,} characters.")
        if len(self.ids) + len(self.messages) > limits.MESSAGES_PER_CALL:
            raise TooLargeError(f"That is over the limit of {limits.MESSAGES_PER_CALL:,} ids a call.")
        validate_label("chat", self.chat)
        for message_id in self.messages:
            validate_label("message id", message_id)


class ErasureItem(BaseModel):
    space: str
    kind: str
    id: str
    text: str
    why: str


class ErasurePlan(BaseModel):
    erased: bool = False
    counts: dict[str, int] = {}
    items: list[ErasureItem] = []  # truncated to a preview; `text` is empty after erasure
    similar: list[ErasureItem] = []  # not erased
    revived: list[ErasureItem] = []  # superseded facts that become current again
    withdrawn: list[ErasureItem] = []  # instead of `revived`, if `with_replaced` is set
    remaining_matches: list[str] = []  # those of `out_of_reach` that were found in this memory
    out_of_reach: list[str] = []
    fingerprint: str = ""  # changes with the messages and user-written text to be erased
