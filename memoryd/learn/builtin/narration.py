"""Detection of role-play narration in one message: actions, gestures and speech with dialogue tags.

Asterisks and quotation marks are recognized in any language, and verbs only in English.
"""

import re
from enum import IntEnum

# An action between single asterisks, as opposed to emphasis inside a sentence.
_ACTION = re.compile(r"(?:^|(?<=[.!?\"”] ))\*(?:[^*\s]+(?: [^*\s]+){1,200}|[a-z]{2,}s)\*(?!\*)", re.MULTILINE)
_SPEECH = re.compile(r'["“«„「]([^"“”«»„「」\n]{1,2000}?(?:[,.!?…—~。！？-]|(?=」)))["”»“」]')
_SENTENCE = re.compile(r"[^.!?…\n*]+[.!?…]*")
_NAME = re.compile(r"\b[a-z]+ [A-Z][a-z]{2,}")
_MIN_SCENE_WORDS = 9  # a longer action describes a scene, and a shorter one accompanies a remark


def _inflect_verbs(verbs: str) -> str:
    """Return a pattern for the regular `verbs`, separated by spaces, in the present and past tense."""
    return "(?:{})(?:e?s|[bdgmnpt]?e?d)?".format("|".join(verbs.split()))


# Verbs that are a gesture by themselves, and verbs that are one only with a direction or a body part.
_GESTURE_VERB = "(?:knelt|leant|" + _inflect_verbs(
    "beckon blink blush bow chuckle clench crouch flinch frown gasp gaze gesture giggle glance glare grimace "
    "grin groan gulp hesitate kneel lean lunge murmur mutter nod nuzzle pout scoff scowl sheathe shiver "
    "shrug shudder sigh smile smirk sneer snort squint stammer stare unsheathe whisper wince wink"
) + ")"  # fmt: skip
_MOTION_VERB = _inflect_verbs(
    "back brush catch clear climb close crawl cross draw drop fold follow grab grip hand head hold hug kiss "
    "lay lie lift look lower narrow offer open pat peer pick place point press pull push put raise reach "
    "rest roll rub run scratch set settle shake shift sink sip sit slide slip sneak squeeze stand step "
    "stretch stroke swing take tap throw tilt toss touch tuck turn walk wave wipe wrap"
)
_TARGET = (
    r"(?:closer|aside|forward|towards?|beside|inside|onto|upon|across|a (?:deep |slow |long )?"
    r"(?:breath|sip|step|seat)|an eyebrow|(?:at|to|behind) (?:her|him|you)|(?:up|down|back|away|around)"
    r"(?= and| at| on|[.,]|$)|(?:my|her|his|your|the|an?) (?:\w+ )?(?:arms?|blade|cheeks?|chin|cloak|door|"
    r"eyes|face|fingers?|forehead|hair|hands?|head|lips|neck|shoulders?|sword|throat|waist|wrist))"
)
_ADVERB = r"(?:(?:\w+ly|just|then) )?"
_SUBJECT = r"(?:I|[Ss]he|[Hh]e|[Yy]ou|[Tt]hey|[Tt]he \w+|(?-i:[A-Z])\w+)"
_GESTURE = re.compile(
    rf"(?:^|, )\W*{_SUBJECT} {_ADVERB}"
    rf"(?:{_GESTURE_VERB}|(?P<motion>{_MOTION_VERB})(?: \w+){{0,3}}? {_TARGET})\b",
    re.IGNORECASE,
)
# In a story, the speaker's own movement needs no target to count as a gesture.
_MOVEMENT = re.compile(
    rf"\W*(?:I|We) {_ADVERB}(?!run )(?:{_MOTION_VERB}|laugh(?:ed)?|sat|stood|"
    r"(?:get|got|go|went|come|came) (?:up|down|in|out|over|back))\b"
)
_SENTENCE_BOUNDARY = re.compile(r"[.!?…]\s+\Z")
_PAST_GESTURE = re.compile(rf"{_SUBJECT} {_ADVERB}(?:\w+ed|knelt|leant)\b", re.IGNORECASE)
_HABIT = re.compile(
    r"\b(?:always|usually|often|never|sometimes|every|whenever|when I|a lot|tend to)\b",
    re.IGNORECASE,
)
_SPEECH_VERB = "(?:said|repl(?:y|ies|ied)|told|" + _inflect_verbs(
    "add admit answer ask call continue explain growl hiss insist laugh offer respond say shout snap tease "
    "tell"
) + f"|{_GESTURE_VERB})"  # fmt: skip
# The tag follows the speech in a novel's style. In an anecdote it comes first.
_DIALOGUE_TAG = re.compile(
    rf"(?:(?<=,[\"”]) {_SUBJECT} \w+|\s*{_SUBJECT} {_ADVERB}{_SPEECH_VERB})\b[^.!?\n\"“]*[.!?]?",
    re.IGNORECASE,
)


class Narration(IntEnum):
    NONE = 0
    GESTURE = 1  # a short action or a narrated gesture, which also accompanies talk about real life
    SCENE = 2  # speech within narration, or a long action


def is_gesture(sentence: str) -> bool:
    """Return whether `sentence` narrates a momentary movement or expression, such as "I shrug"."""
    return bool(_GESTURE.search(sentence)) and not _HABIT.search(sentence) and "?" not in sentence


def _find_dialogue_tag(speech: re.Match[str]) -> re.Match[str] | None:
    return _DIALOGUE_TAG.match(speech.string, speech.end())


def remove_speech(text: str) -> str:
    return _SPEECH.sub("\n", text)


def classify_narration(text: str) -> Narration:
    actions, speeches = _ACTION.findall(text), list(_SPEECH.finditer(text))
    narration = remove_speech(text)
    gestures = [sentence for sentence in _SENTENCE.findall(narration) if is_gesture(sentence)]
    # A quoted sentence that follows narration with nothing to introduce it is in a novel's style.
    has_untagged_speech = any(
        _SENTENCE_BOUNDARY.search(text, max(0, speech.start() - 3), speech.start())
        for speech in speeches
        if speech[1][-1] != ","
    )
    if speeches and (actions or gestures or has_untagged_speech or any(map(_find_dialogue_tag, speeches))):
        return Narration.SCENE
    if any(len(action.split()) >= _MIN_SCENE_WORDS for action in actions):
        return Narration.SCENE
    # Without speech, a gesture in the past tense is as likely to be part of an anecdote.
    present_count = sum(not _PAST_GESTURE.search(gesture) for gesture in gestures)
    if present_count > 1:
        return Narration.SCENE
    starts_with_speech = bool(speeches) and not text[: speeches[0].start()].strip()
    return Narration.GESTURE if actions or present_count or starts_with_speech else Narration.NONE


def _filter_narration(narration: str, is_story: bool) -> str:
    def remove_unless_named(match: re.Match[str], is_removable: bool) -> str:
        return "\n" if is_removable and not (is_story and _NAME.search(match[0])) else match[0]

    # An action without a subject, such as *sits down*, is the speaker's gesture.
    narration = _ACTION.sub(lambda action: remove_unless_named(action, action[0][1].islower()), narration)
    return _SENTENCE.sub(
        lambda sentence: remove_unless_named(
            sentence, is_gesture(sentence[0]) or (is_story and bool(_MOVEMENT.match(sentence[0])))
        ),
        narration,
    )


def remove_gestures(text: str, is_story: bool) -> str:
    """Return `text` without gestures and dialogue tags.

    If `is_story`, a gesture with a proper name remains for lore, and speech loses its quotation marks.
    """
    parts, start = [], 0
    for speech in _SPEECH.finditer(text):
        parts += [_filter_narration(text[start : speech.start()], is_story), speech[1 if is_story else 0]]
        start = (_find_dialogue_tag(speech) or speech).end()
    return "\n".join([*parts, _filter_narration(text[start:], is_story)])
