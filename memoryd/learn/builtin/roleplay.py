"""Annotation of a batch's messages with their language, role-play state and preceding message."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from memoryd.core.types import Role
from memoryd.learn.builtin import frames
from memoryd.learn.builtin.clauses import strip_document, strip_quoted_content
from memoryd.learn.builtin.dates import resolve_relative_dates
from memoryd.learn.builtin.language import LanguageCues, detect_language
from memoryd.learn.builtin.narration import remove_gestures
from memoryd.learn.protocol import ExtractionBatch, ExtractionMessage

# "perhaps": there is narration but no established story, as
# when a user tells a companion character about real life.
RoleplayState = Literal["no", "perhaps", "yes"]


@dataclass(frozen=True, slots=True)
class SceneLine:
    message: ExtractionMessage
    text: str  # without quoted or pasted content
    language: LanguageCues
    roleplay: RoleplayState
    is_group_chat: bool
    previous_message: ExtractionMessage | None  # the message that it may answer
    may_be_in_character: bool = False  # said to a named character, and not marked as real

    @property
    def message_date(self) -> date | None:
        """The message's date; None if it is undated or role-play, whose dates are fictional."""
        return self.message.timestamp.date() if self.message.timestamp and self.roleplay != "yes" else None

    def resolve_dates(self, text: str) -> str:
        return (
            resolve_relative_dates(text, self.message_date, self.language, is_single_occurrence=False)
            if self.message_date
            else text
        )


def _is_retracted_as_joke(
    later_messages: Sequence[ExtractionMessage], message: ExtractionMessage, language: LanguageCues
) -> bool:
    """Return whether the speaker's next message starts by calling `message` a joke."""
    next_message = next((other for other in later_messages if other.speaker == message.speaker), None)
    joke = next_message and language.find_cue("joke", next_message.text[:60])
    return bool(next_message and joke and len(next_message.text[: joke.start()].split()) < 4)


def _get_roleplay_state(chat: Sequence[ExtractionMessage], index: int) -> RoleplayState:
    message = chat[index]
    if message.role == Role.USER and frames.is_about_real_life(message):
        return "no"
    if (score := message.story_score or 0) >= frames.STORY_SCORE:
        return "yes"
    is_near_narration = any(map(frames.has_narration, chat[max(0, index - 2) : index + 2]))
    return "perhaps" if score > 0 or is_near_narration else "no"


def build_scene_lines(batch: ExtractionBatch, languages: Sequence[str]) -> list[SceneLine]:
    chat = [
        replace(message, text=message.text[: frames.MAX_ANALYZED_CHARS])
        for message in frames.add_story_scores([*batch.context, *batch.messages])
    ]
    is_group_chat = len({message.speaker for message in chat if message.role == Role.USER}) > 1
    has_character = batch.frame == "auto" and any(map(frames.is_character_message, (*batch.earlier, *chat)))
    scene_lines = []
    for index, message in enumerate(chat):
        language = detect_language(message.text, languages)
        previous_message = chat[index - 1] if index else None
        text = message.text
        out_of_character_texts = frames.OUT_OF_CHARACTER.findall(text) if message.role == Role.USER else []
        text = frames.OUT_OF_CHARACTER.sub("\n", text)
        if index < len(batch.context) or _is_retracted_as_joke(
            chat[index + 1 : index + 3], message, language
        ):
            continue
        if (
            previous_message
            and previous_message.role == Role.ASSISTANT
            and language.has_cue("invites_paste", previous_message.text[-200:])
        ):
            continue
        roleplay_by_frame: dict[str, RoleplayState] = {
            "auto": _get_roleplay_state(chat, index),
            "real": "no",
            "story": "yes",
        }
        if (roleplay := roleplay_by_frame[batch.frame]) == "no":
            text = strip_document(strip_quoted_content(text, language), language)
        else:
            text = strip_quoted_content(remove_gestures(text, is_story=roleplay == "yes"), language)
        may_be_in_character = (
            has_character and message.role == Role.USER and not frames.is_about_real_life(message)
        )
        scene_lines.append(
            SceneLine(message, text, language, roleplay, is_group_chat, previous_message, may_be_in_character)
        )
        if out_of_character_texts and batch.frame != "story":
            text = "\n".join(remark.strip("()[]") for remark in out_of_character_texts)
            scene_lines.append(SceneLine(message, text, language, "no", is_group_chat, None))
    return scene_lines
