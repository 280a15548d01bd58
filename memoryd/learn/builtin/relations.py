"""Rules that decide whether a later claim duplicates, replaces or may replace an earlier one."""

from typing import Literal

from memoryd.core.text import fold_characters
from memoryd.learn.builtin.claims import Claim

# Minimum cosines for two values to share a category, and for two statements to share a topic.
_SAME_CATEGORY_COSINE = 0.45
_SAME_TOPIC_COSINE = 0.6
_RELATED_COSINE = 0.3  # for two statements that also share a word
_TOPICS_WITHOUT_CHANGE_CUE = ("name", "age", "diet")
_CHANGE_CUES = ("present", "correcting", "replace", "adjust", "ended")

LinkType = Literal["same", "conflicts", "doubtful"]


def compute_similarity(a: Claim, b: Claim) -> float:
    vector, other_vector = (claim.classification.vector if claim.classification else None for claim in (a, b))
    if vector is not None and other_vector is not None:
        return float(vector @ other_vector)
    return len(a.stems & b.stems) / max(1, len(a.stems), len(b.stems))


def _is_duplicate(new: Claim, old: Claim) -> bool:
    same_words = bool(new.stems) and new.stems == old.stems and new.dates == old.dates
    return same_words and new.is_negated == old.is_negated and new.has_cue("past") == old.has_cue("past")


def _ends_claim(ended_stems: frozenset[str], old: Claim) -> bool:
    """Return whether `ended_stems` refer to the whole of `old`, and not only to one item of a list."""
    shared_stems = ended_stems & old.stems
    shared_names = shared_stems & old.name_stems
    if (
        not shared_stems
        or old.has_cue("ended")
        or (old.is_negated and not shared_names)
        or not (old.is_simple or old.topics)
    ):
        return False
    if old.has_cue("list") and len(old.stems - shared_stems) > 1 and not old.topics:
        return False
    if shared_stems == {old.verb} and old.category == "drink":
        return False  # "I quit drinking" is not about tea
    return (
        2 * len(shared_stems) > len(ended_stems)
        or bool(shared_names and len(ended_stems) <= 4)
        or shared_stems == old.stems
    )


def _negates_claim(new: Claim, old: Claim) -> bool:
    if new.old_value and _ends_claim(new.extract_content_stems(new.old_value), old):
        return True
    if new.has_cue("ended"):
        return (new.is_simple or bool(new.name_stems & old.name_stems)) and _ends_claim(new.stems, old)
    if new.is_negated == old.is_negated or new.has_cue("past") or new.dates or old.dates:
        return False
    denial, assertion = (new, old) if new.is_negated else (old, new)
    return bool(denial.stems) and denial.stems <= assertion.stems and len(assertion.stems - denial.stems) <= 1


def _changes_attribute(topic: str, new: Claim, old: Claim) -> bool:
    is_explicit = bool(new.old_value) or new.has_cue_nearby("replace") or new.has_cue_nearby("ended")
    has_change_cue = is_explicit or new.has_cue_nearby("change")
    if topic == "home":
        return bool(
            has_change_cue
            and new.home_location
            and old.home_location
            and not new.home_location & old.home_location
        )
    if topic == "age":
        return new.quantities != old.quantities
    if topic != "work":
        return (has_change_cue or topic in _TOPICS_WITHOUT_CHANGE_CUE) and not (
            new.name_stems and new.name_stems <= old.name_stems
        )
    if is_explicit or new.has_cue_nearby("new_job"):
        return True
    # A role and an employer are two facts, and a promotion keeps the employer.
    is_promotion = (
        new.has_cue_nearby("promotion") and old.has_cue("place_of_work") and not old.has_cue("being")
    )
    return has_change_cue and bool(new.name_stems) == bool(old.name_stems) and not is_promotion


def _fills_same_slot(new: Claim, old: Claim) -> bool:
    if new.has_cue("favourite") != old.has_cue("favourite"):
        return False
    allow_subset = not new.has_cue("favourite")
    if not any(a == b or (allow_subset and (a < b or b < a)) for a in new.slots for b in old.slots):
        return False
    if new.has_cue("kin"):  # "my wife is a surgeon" and "my wife is learning Greek" both hold
        return bool(new.name_stems and old.name_stems) and not new.has_cue("place")
    return bool(new.name_stems) == bool(old.name_stems) and bool(new.quantities) == bool(old.quantities)


def _changes_quantity(new: Claim, old: Claim) -> bool:
    """Return whether `new` gives a different amount, day or time for the same thing as `old`."""
    if (
        not (new.quantities and old.quantities)
        or new.quantities == old.quantities
        or not (new.is_simple and old.is_simple)
    ):
        return False
    new_stems, old_stems = new.measured_stems, old.measured_stems
    if not new_stems:
        return bool(new.units & old.units)
    shared_stems = new_stems & old_stems
    if (
        new.has_cue("adjust")
        and shared_stems - {new.verb, old.verb}
        and len(new_stems) <= 2
        and len(old_stems) <= 3
    ):
        return True
    return bool(shared_stems) and (
        new_stems <= old_stems
        or old_stems <= new_stems
        or 3 * len(shared_stems - {new.verb}) > len(new_stems | old_stems)
    )


def _replaces_same_category(new: Claim, old: Claim) -> bool:
    """Return whether `new` has a replacement cue and a value of the same category as `old`.

    Used when no attribute is recognized.
    """
    is_same_category = new.category is not None and new.category == old.category
    mentions_old_name = bool(
        new.name_stems and old.name_stems & new.language.extract_stems(new.context_text) - new.stems
    )
    if new.has_cue("replace") or new.old_value:
        return mentions_old_name or is_same_category or compute_similarity(new, old) >= _SAME_CATEGORY_COSINE
    has_replace_cue = new.has_cue_nearby("replace")
    if new.language.code != "en":
        shared_stems = len(new.stems & old.stems)
        if new.has_cue("favourite") and old.has_cue("favourite"):
            return shared_stems > 1
        return (
            bool(shared_stems) and new.has_cue("change") and (has_replace_cue or new.has_cue_nearby("ended"))
        )
    if is_same_category and (
        has_replace_cue or new.has_cue_nearby("ended") or (new.has_cue("only") and new.has_cue("present"))
    ):
        return True
    if (
        new.has_cue("several")
        or old.has_cue("several")
        or not (new.has_cue("present") or new.has_cue("correcting"))
    ):
        return False
    if mentions_old_name or (is_same_category and new.category in old.topics and new.category != "work"):
        return True
    min_similarity = _SAME_CATEGORY_COSINE if new.has_cue_nearby("ended") else _SAME_TOPIC_COSINE
    is_similar = bool(_get_shared_stems(new, old)) and compute_similarity(new, old) >= min_similarity
    has_same_verb = new.verb == old.verb != "" and bool(new.name_stems and old.name_stems)
    return is_similar or (has_same_verb and new.stems - new.name_stems <= old.stems)


def _get_shared_stems(new: Claim, old: Claim) -> frozenset[str]:
    """Return the stems that both claims have, apart from their verbs and their subject."""
    return (new.stems & old.stems) - {new.verb, old.verb} - new.language.extract_stems(new.subject)


def _differs_in_one_word(new: Claim, old: Claim) -> bool:
    """Return whether `new` repeats `old` with another value of the same type: a name, a number or neither."""
    has_same_type = (bool(new.name_stems - old.stems), bool(new.quantities)) == (
        bool(old.name_stems - new.stems),
        bool(old.quantities),
    )
    return has_same_type and len(new.stems - old.stems) == 1 and bool(_get_shared_stems(new, old))


def _gives_new_value(new: Claim, old: Claim) -> bool:
    has_different_values = bool(new.stems - old.stems and old.stems - new.stems)
    if new.is_negated or old.is_negated or new.has_cue("musing") or not has_different_values:
        return False
    if new.has_cue("also") or (
        new.has_cue_nearby("also_nearby") and not (new.has_cue_nearby("replace") or new.old_value)
    ):
        return False
    if topics := new.topics & old.topics:
        return any(_changes_attribute(topic, new, old) for topic in topics)
    if new.has_cue_nearby("new_job"):
        if "work" in old.topics and not new.topics and (new.has_cue("being") or new.has_cue("present")):
            return bool(new.name_stems or new.has_cue("being"))
        if new.has_cue("being") and old.has_cue("being") and not (old.topics or old.name_stems):
            max_stems = 2 if old.language.uses_spaces else 5
            return old.category == "work" or (old.classification is None and len(old.stems) <= max_stems)
    if (
        not (new.is_simple and old.is_simple)
        or "home" in new.topics | old.topics
        or (new.topics and old.topics)
    ):
        return False
    has_update_cue = (
        new.old_value
        or any(map(new.has_cue, ("present", "correcting", "adjust", "replace")))
        or new.has_cue_nearby("retraction")
    )
    if _fills_same_slot(new, old) and (
        has_update_cue or new.has_cue_nearby("replace") or new.has_cue("new") or new.has_cue("favourite")
    ):
        return True
    if new.has_cue_nearby("retraction") and _differs_in_one_word(new, old):
        return True
    if has_update_cue and _changes_quantity(new, old):
        return (
            new.has_cue("replace")
            or new.has_cue("adjust")
            or not (new.has_cue("several") or old.has_cue("several"))
        )
    return _replaces_same_category(new, old)


def _is_conflict(new: Claim, old: Claim) -> bool:
    if "partner" in new.topics & old.topics:
        return _negates_claim(new, old) or _gives_new_value(new, old)
    if new.subject == old.subject:
        are_different_people = new.subject_name and old.subject_name and new.subject_name != old.subject_name
        return not are_different_people and (_negates_claim(new, old) or _gives_new_value(new, old))
    # Different subjects can refer to one person: "Tess and I broke up" and "my girlfriend Tess".
    if new.subject and not new.language.extract_stems(f"{new.subject} {new.subject_name}") & old.stems:
        return False
    if (
        not new.stems & old.name_stems
        and not new.language.extract_stems(f"{new.subject} {old.subject}") <= new.stems & old.stems
    ):
        return False
    is_comparable = _fills_same_slot(new, old) or fold_characters(old.subject_name) == new.subject != ""
    return _negates_claim(new, old) or (is_comparable and _gives_new_value(new, old))


def _is_same_matter(new: Claim, old: Claim) -> bool:
    """Return whether `new` may make `old` outdated, although no rule shows that it does."""
    has_change_cue = any(map(new.has_cue, _CHANGE_CUES)) or new.has_cue_nearby("retraction")
    if has_change_cue and new.stems & old.name_stems and new.is_simple and old.is_simple:
        return True
    if new.subject != old.subject or len({new.subject_name, old.subject_name} - {""}) > 1:
        return False
    topics = new.topics & old.topics
    if topics - {"work", "home"} or ("home" in topics and new.home_location - old.home_location):
        return True
    similarity = compute_similarity(new, old)
    if has_change_cue and new.has_cue("medical") and old.has_cue("medical"):
        return True
    if has_change_cue:
        return similarity >= (_RELATED_COSINE if _get_shared_stems(new, old) else _SAME_TOPIC_COSINE)
    if new.has_cue("change") or new.is_negated != old.is_negated:
        return similarity >= _SAME_CATEGORY_COSINE and bool(new.stems & old.stems) and old.is_simple
    return (
        similarity >= _SAME_CATEGORY_COSINE and _differs_in_one_word(new, old) and not new.has_cue("several")
    )


def classify_relation(new: Claim, old: Claim) -> LinkType | None:
    """Return the relation of `new` to the earlier claim `old`, or None if they are independent."""
    if _is_duplicate(new, old):
        return "same"
    if not _is_conflict(new, old):
        return "doubtful" if _is_same_matter(new, old) else None
    # Relayed words retire nothing, and only a denial retires a medical condition.
    is_uncertain = new.has_cue("reporting") or (old.has_cue("medical") and not _negates_claim(new, old))
    return "doubtful" if is_uncertain else "conflicts"
