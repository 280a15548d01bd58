"""The record of a proposal that a check did not accept."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

ProposalKind = Literal["fact", "retirement", "merge", "profile_line"]


class RejectionReason(StrEnum):
    QUESTION = "question"
    FRAGMENT = "fragment"
    UNKNOWN_SUBJECT = "unknown_subject"
    UNSUPPORTED = "unsupported"  # the cited messages or facts do not say it
    NOT_ASSERTED = "not_asserted"  # the cited messages only ask or suppose it
    UNRELATED = "unrelated"  # the two facts are about different matters
    DIFFERENT_VALUE = "different_value"  # the alleged duplicate has another name, number or polarity
    ADDS_DETAIL = "adds_detail"  # the alleged duplicate may say more
    # A retirement that is rejected for one of the following reasons leaves a doubtful link.
    COMPATIBLE = "compatible"  # both facts can be true
    TOO_MANY = "too_many"  # one fact would retire several without a stated change
    NO_STATED_CHANGE = "no_stated_change"
    SAFETY = "safety"  # the old fact is a constraint that the message does not explicitly end
    UNRELIABLE_MODEL = "unreliable_model"

    @property
    def is_model_error(self) -> bool:
        """Whether the proposal was wrong, as opposed to unverifiable."""
        return self not in (self.ADDS_DETAIL, self.NO_STATED_CHANGE, self.SAFETY, self.UNRELIABLE_MODEL)


@dataclass(frozen=True)
class Rejection:
    kind: ProposalKind
    reason: RejectionReason
    text: str
    other_text: str = ""  # the stored fact that a retirement or merge names
