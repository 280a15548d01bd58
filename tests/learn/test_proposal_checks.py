"""Tests of the checks on single LLM proposals. All messages and responses are model-written."""

import pytest

from memoryd.learn.checks.extractor import CheckedExtractor
from memoryd.learn.checks.quality import QualityLog
from memoryd.learn.llm_extractor import LlmExtractor
from memoryd.learn.protocol import ExtractionBatch, ExtractionMessage, StoredFact
from tests.helpers.database import get_database
from tests.helpers.extraction import build_extraction, build_fact


@pytest.fixture
def build_extractor(memory, embedder):
    """Return a factory of checked extractors that have no history and always receive `response`."""

    def create_extractor(response):
        settings = memory.settings.llm.model_copy(update={"model": repr(response)})
        extractor = LlmExtractor(lambda *_: response, lambda: 8000)
        return CheckedExtractor(
            extractor, lambda: embedder, ["en"], QualityLog(get_database(memory), settings)
        )

    return create_extractor


def build_stored_fact(text, fact_id=1):
    return StoredFact(fact_id, text, "User", "real", "lasting", None)


def build_batch(chat, stored_texts=()):
    """Build a batch from `chat`: alternating messages separated by "|", ending with the user's."""
    texts = chat.split("|")
    roles = ["user" if (len(texts) - index) % 2 else "assistant" for index in range(len(texts))]
    messages = [
        ExtractionMessage(index, role, role.title(), text, None)
        for index, (role, text) in enumerate(zip(roles, texts, strict=True))
    ]
    matches = [(build_stored_fact(text, index), 0.5) for index, text in enumerate(stored_texts, 1)]
    return ExtractionBatch(
        messages, [], "auto", frozenset(), [], lambda queries, _: [matches for _ in queries]
    )


def extract_fact(build_extractor, chat, text, stored_texts=(), **fields):
    """Propose `text` from the last message of `chat`. Return the accepted draft, or the rejection reason."""
    extractor = build_extractor(build_extraction(build_fact(text, chat.count("|") + 1, **fields)))
    drafts = extractor.extract_batch(build_batch(chat, stored_texts)).facts
    return drafts[0] if drafts else extractor.rejections[0].reason


SUPPORTED_FACTS = [
    ("haven't touched meat since uni", "User is vegetarian."),
    ("night shifts on the ward are killing me", "User works night shifts at a hospital."),
    ("What's your cat called?|biscuit", "User has a cat named Biscuit."),
    ("Do you have any allergies?|shellfish, sadly", "User is allergic to shellfish."),
    ("Are you still in Porto?|yep", "User lives in Porto."),
    ("How old are you?|34", "User is 34 years old."),
    ("My sister Ingrid is visiting|Lovely!|she's a vet btw", "User's sister Ingrid is a veterinarian."),
    ("dentist tmrw at 3, dreading it", "User has a dental appointment on 2026-03-12 at 15:00."),
    ("flying out tomorrow", "User has a flight on Friday, 2026-03-13."),
    ("we tie the knot next June!!", "User is getting married in June 2027."),
    ("been in NYC for ten years", "User has lived in New York for ten years."),
    ("greetings from rainy Holland, home sweet home", "User lives in the Netherlands."),
    ("I'm fasting for Ramadan so no lunch ideas", "User is a Muslim who observes Ramadan."),
    ("2 years sober today", "User does not drink alcohol."),
    ("milk wrecks my stomach", "User is lactose intolerant."),
    ("If I eat gluten I'm ill for days", "User gets sick from gluten."),
    ("I'm not allergic to cats but dogs make me wheeze", "User is allergic to dogs."),
    ("any dessert that works with my nut allergy?", "User is allergic to nuts."),
    ("What should I bring to Tom's wedding on Saturday?", "User attends Tom's wedding on 2026-05-02."),
    ("what if I moved to Berlin? seriously tempted", "User is considering a move to Berlin."),
    ("the little one starts nursery soon", "User has a young child."),
    ("20 weeks along and the scan went well", "User is 20 weeks pregnant."),
    ("got the keys!! finally a homeowner", "User bought a house."),
    ("can't even look down from a balcony", "User is afraid of heights."),
    ("they let me go on friday", "User lost their job on 2026-02-06."),
    ("mostly write Go and a bit of C at work", "User is a software developer who uses Go and C."),
    ("1. Postgres 2. SQLite. Which one?|the second", "User chose SQLite."),
    ("I smoke, I know I know", "User smokes."),
    ("ich ess seit Jahren kein Fleisch mehr", "Der Nutzer ist Vegetarier."),
    ("Wie heißt dein Hund?|Bruno", "User hat einen Hund namens Bruno."),
    ("ich arbeite als Hebamme und bin dauernd müde", "User is a midwife."),
    ("je bosse de nuit à l'hôpital", "L'utilisateur travaille la nuit dans un hôpital."),
    ("los frutos secos me dan alergia", "El usuario es alérgico a los frutos secos."),
    ("я уже год как не пью", "Пользователь не употребляет алкоголь."),
    ("猫を二匹飼ってるよ", "ユーザーは猫を2匹飼っている。"),
    ("我在成都当老师", "用户是成都的一名教师。"),
    ("我在成都当老师", "User teaches in Chengdu."),
    ("저는 부산에 살아요", "사용자는 부산에 거주한다."),
    ("asun Tampereella kissani kanssa", "Käyttäjä asuu Tampereella."),
    ("أنا أعمل طبيبة في عمّان", "المستخدمة طبيبة في عمّان."),
]

UNSUPPORTED_FACTS = [
    ("how many ml in a cup", "how many ml in a cup", "question"),
    ("Is rice ok to reheat?", "Is rice ok to reheat?", "question"),
    ("what's an index fund", "User asked what an index fund is.", "question"),
    ("週末なにしよう？", "週末なにしよう？", "question"),
    ("eating it now. 7/10", "7/10", "fragment"),
    ("no flour lol. anyway", "no flour lol", "fragment"),
    ("thanks, that helped", "User is afraid of heights.", "unsupported"),
    ("the printer is jammed again", "User has two daughters.", "unsupported"),
    ("I keep bees", "User is allergic to penicillin.", "unsupported"),
    ("I work at a bakery", "User works at Siemens.", "unsupported"),
    ("I have a dog", "User has a dog named Maximilian.", "unsupported"),
    ("luckily I'm not allergic to peanuts", "User is allergic to peanuts.", "unsupported"),
    ("Am I allergic to kiwi?", "User is allergic to kiwi.", "not_asserted"),
    ("Is it nice to live in Lisbon?", "User lives in Lisbon.", "not_asserted"),
    ("If I lived in Berlin, would I need a car?", "User lives in Berlin.", "not_asserted"),
]

# Each row has the stored fact, the chat and the new fact.
REPLACEMENTS = [
    ("User lives in Leeds.", "greetings from the new flat in Bristol", "User lives in Bristol."),
    ("User lives in Leeds.", "we're in Bristol for good", "User moved to Bristol."),
    ("User works at a pharmacy.", "first shift at the library went well", "User works at a library."),
    ("User is a waiter.", "I'm an electrician now", "User works as an electrician."),
    ("User is a student.", "graduated and started at Arup", "User is an engineer at Arup."),
    ("User is a nurse.", "I retired last month", "User is retired."),
    ("User drives a Fiesta.", "swapped it for a Kia", "User has a Kia."),
    ("User has an iPhone 12.", "got a new phone, a Galaxy S25", "User has a Galaxy S25."),
    ("User's boyfriend is Jonas.", "we broke up", "User is single."),
    ("User's boyfriend is Jonas.", "that's over, I'm with Mats now", "User's partner is Mats."),
    ("User's boss is Helen.", "I report to Raj now", "User reports to Raj."),
    ("User's name is Jhon.", "oops, it's John", "User's name is John."),
    ("User's favourite band is Muse.", "Wilco have taken the top spot", "User's favourite band is Wilco."),
    ("User banks with HSBC.", "moved everything to Starling", "User uses Starling for banking."),
    ("User plays tennis on Mondays.", "tennis is on Fridays now", "User plays tennis on Fridays."),
    ("User smokes.", "six months without a cigarette", "User no longer smokes."),
    ("User has no pets.", "we adopted a puppy!", "User has a puppy."),
    ("User has a dog named Rex.", "Rex died on Sunday", "User's dog Rex died on 2026-03-01."),
    ("User is vegan.", "I eat meat again these days", "User eats meat."),
    ("User follows a paleo diet.", "gave that up, I'm vegetarian now", "User is vegetarian."),
    (
        "User is allergic to walnuts.",
        "it's pecans as well as walnuts",
        "User is allergic to walnuts and pecans.",
    ),
    ("User is allergic to eggs.", "turns out I'm not allergic to eggs", "User is not allergic to eggs."),
    ("User is allergic to eggs.", "Mind your egg allergy.|oh I outgrew that", "User can eat eggs."),
    ("User is allergic to aspirin.", "sorry, I meant codeine", "User is allergic to codeine."),
    ("User takes 50 mg of sertraline.", "GP upped my sertraline to 100", "User takes 100 mg of sertraline."),
    ("User is pregnant.", "our daughter was born on Monday!", "User has a newborn daughter."),
    ("User wohnt in Kiel.", "bin jetzt in Ulm zu Hause", "User lebt in Ulm."),
    ("User conduit une Clio.", "maintenant j'ai une Zoé", "User possède une Zoé."),
    ("Userは京都に住んでいる。", "今は神戸に住んでます", "Userは神戸に住んでいる。"),
    ("User asuu Turussa.", "muutin Ouluun", "User asuu Oulussa."),
]

DOUBTFUL_REPLACEMENTS = [
    ("User is allergic to walnuts.", "it's pecans as well as walnuts", "User is allergic to pecans."),
    ("User is allergic to walnuts.", "I'm allergic to kiwi now", "User is allergic to kiwi."),
    ("User is allergic to walnuts.", "had a walnut brownie today", "User eats walnuts."),
    ("User is allergic to walnuts.", "had a walnut brownie today", "User is not allergic to walnuts."),
    ("User is allergic to walnuts.", "I stopped baking with nuts", "User is no longer allergic to walnuts."),
    ("User takes warfarin.", "I started taking vitamin D", "User takes vitamin D."),
    ("User is vegan.", "made chicken salad for the picnic", "User made chicken salad."),
    ("User likes jazz.", "I like techno", "User likes techno."),
    ("User has a cat.", "I have a dog", "User has a dog."),
    ("User's sister is Ana.", "my brother is Luis", "User's brother is Luis."),
]

UNRELATED_REPLACEMENTS = [
    ("User lives in Leeds.", "I took up pottery", "User does pottery."),
    ("User has a daughter named Mia.", "I drive a van now", "User drives a van."),
    ("User is allergic to walnuts.", "I switched to Linux", "User uses Linux."),
    ("User plays the cello.", "I quit coffee", "User no longer drinks coffee."),
]


def test_paraphrased_facts_are_accepted(build_extractor):
    results = {text: extract_fact(build_extractor, chat, text) for chat, text in SUPPORTED_FACTS}
    assert {text: reason for text, reason in results.items() if isinstance(reason, str)} == {}


def test_unsupported_facts_are_rejected_with_their_reason(build_extractor):
    reasons = {text: extract_fact(build_extractor, chat, text) for chat, text, _ in UNSUPPORTED_FACTS}
    assert reasons == {text: reason for _, text, reason in UNSUPPORTED_FACTS}


def test_subject_must_occur_in_chat_or_stored_fact(build_extractor):
    chat, text = "she keeps bees", "Ingrid keeps bees."
    assert extract_fact(build_extractor, chat, text, about="Ingrid") == "unknown_subject"
    draft = extract_fact(build_extractor, chat, text, ["User's sister is Ingrid."], about="Ingrid")
    assert draft.subject == "Ingrid"
    assert extract_fact(build_extractor, "I keep bees", "User keeps bees.", about="hobby").subject == "User"


def test_miscounted_citation_is_corrected(build_extractor):
    draft = extract_fact(build_extractor, "I keep bees|Nice.|ok|Anything else?|no thanks", "User keeps bees.")
    assert draft.source_ids == [0]


@pytest.mark.parametrize(
    ("cases", "expected_counts"),
    [(REPLACEMENTS, (1, 0)), (DOUBTFUL_REPLACEMENTS, (0, 1)), (UNRELATED_REPLACEMENTS, (0, 0))],
    ids=["retired", "linked", "ignored"],
)
def test_conflict_is_resolved_by_its_evidence(build_extractor, cases, expected_counts):
    mismatches = {}
    for old_text, chat, text in cases:
        draft = extract_fact(build_extractor, chat, text, [old_text], conflicts="K1")
        outcome = draft if isinstance(draft, str) else (len(draft.conflicts), len(draft.doubts))
        if outcome != expected_counts:
            mismatches[old_text, chat] = outcome
    assert mismatches == {}


@pytest.mark.parametrize(
    ("stored_text", "text", "is_merged"),
    [
        ("User lives in Leeds with two cats.", "User lives in Leeds.", True),
        ("User lives in Leeds.", "User is based in Leeds.", True),
        ("User lives in Leeds.", "User lives in York.", False),
        ("User has 2 children.", "User has 3 children.", False),
        ("User's birthday is on 3 March.", "User's birthday is on 5 April.", False),
        ("User drinks coffee.", "User does not drink coffee.", False),
        ("User likes olives.", "User hates olives.", False),
        ("User is allergic to walnuts.", "User is allergic to pecans.", False),
        ("User mag Tee.", "User mag Kaffee.", False),
    ],
)
def test_fact_is_merged_only_if_it_adds_nothing(build_extractor, stored_text, text, is_merged):
    draft = extract_fact(build_extractor, text.replace("User", "I"), text, [stored_text], repeats="K1")
    assert bool(draft.duplicates) == is_merged


def test_unsupported_profile_line_is_replaced_by_its_facts(build_extractor):
    texts = ["User lives in Leeds.", "User is a nurse.", "User is allergic to eggs.", "User keeps bees."]
    proposals = {
        "User is a nurse based in Leeds.": "1,2",
        "User is not allergic to eggs.": "3",
        "User keeps bees in Cornwall.": "4",
        "What does the user like?": "1",
        "User enjoys opera.": "2",
    }
    extractor = build_extractor({"lines": [{"text": text, "from": ids} for text, ids in proposals.items()]})
    lines = extractor.build_profile([build_stored_fact(text, i) for i, text in enumerate(texts)], 10)
    assert [line.text for line in lines] == ["User is a nurse based in Leeds.", *texts[2:]]
