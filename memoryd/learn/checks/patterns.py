"""Patterns over lower-case text without accents, in addition to the built-in extractor's cues."""

import re

_MEDICAL_WORDS = (
    r"\b(?:allerg|alerg|intoleran|anaphyla|c[o]?eliac|diabet|epilep|asthma|medica[tm]|prescri|pregnan"
    r"|epipen|insulin|warfarin|\d+ ?mg\b|unvertrag|uczul|аллерг)\w*|过敏|過敏|アレルギー|알레르기"
)
MEDICAL = re.compile(_MEDICAL_WORDS)
DENIED_MEDICAL = re.compile(
    rf"(?:\b(?:not|no|never|no longer)|n't) (?:(?:actually|really|been|have|an?) )*(?P<word>{_MEDICAL_WORDS})"
)
DIET = re.compile(r"\b(?:veg[ae]|pesc[ae]tarian|keto|halal|kosher|diet\b|teetotal|meat\b)")
# A medical condition has ended or never existed.
RECOVERY = re.compile(
    r"\b(?:outgr[eo]wn?|gr[eo]wn? out of|negative|ruled out|cleared|misdiagnos\w+|took me off|taken off"
    r"|(?:is|are) (?:\w+ )?(?:fine|safe|ok)|can (?:\w+ ){1,3}again)\b"
)
PREGNANCY = re.compile(r"\bpregnan")
PREGNANCY_END = re.compile(r"\b(?:gave birth|born|(?:had|lost) (?:the|our) baby|miscarr\w+|newborn)\b")
# Words of a constraint that do not identify it.
CONDITION_TYPE = re.compile(r"al+erg|intoleran|medica[tm]|prescri|unvertrag|аллерг|tak(?:es?|ing)$|mg$")
# The speaker says that an earlier statement was an error.
SELF_CORRECTION = re.compile(
    r"\b(?:i meant|misspoke|typo\w*|wrong|my mistake|mixed (?:\w+ )?up|scratch that)\b"
)
ADDITION = re.compile(r"\b(?:as well|also|too|both|on top of|in addition|not (?:just|only))\b")
NEGATION = re.compile(r"\b(?:not|no|never|cannot|without|stopped|quit|former|gave up)\b|n't\b")
# A predicate that holds for several objects at once.
MULTI_VALUED = re.compile(
    r"\b(?:likes|loves|enjoys|dislikes|hates|plays|speaks|collects|visited|is (?:afraid|a fan) of"
    r"|(?P<possession>owns|has(?= an? )))\b"
)
# Matters whose values an embedder scores as unrelated, such as two occupations. Matched without the subject.
TOPICS = (
    re.compile(
        r"^(?:now )?(?:is (?:now )?(?:an? |retired|\w*employed)|works|became|teaches)|\b(?:job|career)\b"
    ),
    re.compile(r"\b(?:lives|resides|moved to|based in|home)\b"),
    re.compile(r"\b(?:boss|manager|supervisor|reports to)\b"),
    re.compile(r"\b(?:\w+friend|partner|dating|relationship|single|married|engaged|divorced|wife|husband)\b"),
    re.compile(r"\b(?:drives|car)\b"),
    re.compile(r"\b(?:attends|studies|school|student|graduated)\b"),
)
# The attribute in "Ada's favourite film is Arrival".
ATTRIBUTE = re.compile(
    r"^[^']{1,40}'s (?:(?:new|current|favou?rite) )*(?P<name>\w+(?: \w+){0,2}?) (?:is|are) "
)

CLAUSE_BOUNDARY = re.compile(r"(?<=[.!?;,])\s+|(?<=[。！？，、])|\n+")
HYPOTHESIS = re.compile(
    r"^(?:what if|imagine|suppose|hypothetically|let'?s say|if (?:i|we) (?:were|won|\w+[^e]ed))\b"
)
HEDGE = re.compile(r"\b(?:if|would|might|may|consider|think|wonder|want|hop|plan|dream)")
QUESTION_START = re.compile(
    r"^(?:what(?:'?s)?|how|why|where|who|which|(?:is|are|does|do|did|can|could|should|would) "
    r"(?:i|you|we|it|there|the|an?)|am i)\b"
)
SELF_QUESTION = re.compile(r"^(?:am i|could i be|might i be|do i have an?|do you think i(?:'?m| am| have))\b")
REPORTED_QUESTION = re.compile(
    r"^(?:the )?\w+ (?:ask(?:s|ed)|is asking|want(?:s|ed) to know|inquired) "
    r"(?:how|what|why|where|when|who|which|whether|if|about)\b"
)
# A first-person statement from which any adequate model extracts a fact.
PLAIN_STATEMENT = re.compile(
    r"(?:^|\b(?:and|but|so|also|btw) )(?:i (?:live in|work (?:at|as|for|in)|moved to|study|drive an?)"
    r"|i(?:'m| am|m) (?:allergic|vegan|vegetarian|married|pregnant|from|\d\d\b)"
    r"|i(?:'m| am|m) an? (?:nurse|\w+(?:er|ist|or|ian))\b|i was born"
    r"|i have (?:an?|two|three|\d) (?:dog|cat|son|daughter|kid|child|brother|sister)"
    r"|my (?:name|wife|husband|partner|son|daughter|sister|brother|dog|cat|job|birthday)(?:'s name)? is"
    r"|ich (?:wohne|arbeite)|j'habite|je travaille|vivo en|trabajo (?:en|de|como)|moro em|abito a"
    r"|я (?:живу|работаю))"
    r"|我住在|に住んで"
)
