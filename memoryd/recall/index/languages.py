"""Per-language word lists for recall. Words are separated by spaces, phrases by commas."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from memoryd.core.config import MULTILINGUAL_MODEL
from memoryd.core.errors import InvalidInputError


@dataclass(frozen=True)
class Language:
    name: str  # in lower case, also the name of its Snowball stemmer
    has_stemmer: bool = True
    stop_words: str | None = None  # None selects the list in stop_words.toml
    irregular_forms: str = ""  # groups of forms that stemming misses, canonical form first
    time_questions: str = ""  # phrases that ask for a time
    time_words: str = ""  # words that state a time
    first_person_words: str = ""  # starts with the words for "I" and "my"
    personal_patterns: str = ""  # mark a message as about the user; default: `first_person_words`
    question_words: str = ""  # identify a question that has no question mark
    second_person_words: str = ""
    assistant_references: str = ""  # phrases that ask for the assistant's own words
    history_references: str = ""  # patterns that make a message depend on earlier ones
    weak_history_references: str = ""  # the same, but only in a message with few other terms
    small_talk: str = ""
    requests: str = ""  # patterns that start a request, or a question without a question mark
    assertions: str = ""  # patterns with which speakers state something about themselves, even in a question
    subordinators: str = ""  # before one of `assertions`, they make it part of the question
    retractions: str = ""  # patterns that withdraw or reverse the previous sentence
    about_chat: str = ""  # patterns that ask what was asked or discussed
    request_objects: str = ""  # phrases whose first-person word says nothing about the user
    second_person: str = ""
    pronouns: str = ""  # at the start of a sentence, they refer to the one before
    relations: str = ""  # groups of synonyms for relatives, other people and pets
    naming: str = ""  # phrases between such a word and a name


LANGUAGES = {
    "en": Language(
        "English",
        stop_words="""a about above after again all also am an and any are aren as at be because been before
        being both but by can could couldn d did didn do does doesn doing don down during each for from had
        has have haven having he her here hers herself him himself his how i if im in into is isn it its
        itself just ll m me more most my myself no nor not of off on once only or other our ours out over own
        re s same she should so some such t than that the their theirs them themselves then there these they
        this those through to too under until up ve very was wasn we were what when where which while who
        whom why will with would wouldn you your yours yourself""",
        irregular_forms="""become became, begin began begun, break broke broken, bring brought, build built,
        buy bought, catch caught, choose chose chosen, come came, draw drew drawn, drink drank,
        drive drove driven, eat ate eaten, fall fell fallen, feed fed, feel felt, fight fought, find found,
        fly flew flown, forget forgot forgotten, get got gotten, give gave given, go went gone goes,
        grow grew grown, hear heard, hide hid hidden, hold held, keep kept, know knew known, lead led,
        leave left, lose lost, make made, meet met, pay paid, ride rode ridden, run ran, say said,
        see saw seen, sell sold, send sent, shoot shot, sing sang sung, sit sat, sleep slept,
        speak spoke spoken, spend spent, steal stole stolen, swim swam, take took taken, teach taught,
        tell told, think thought, throw threw thrown, wake woke, wear wore worn, win won, write wrote written,
        child children kid kids, man men, woman women, wife wives, foot feet, tooth teeth, mouse mice,
        mother mom mum, father dad, favorite favourite fav fave, color colour colours,
        photo pic pics picture pictures, movie film films""",
        time_questions="""when, how long, what year, which year, what month, which month, what day, which day,
        what date""",
        time_words="""yesterday today tonight tomorrow ago recently weekend week weeks month months year years
        monday tuesday wednesday thursday friday saturday sunday""",
        first_person_words="i my me we our mine im",
        question_words="what, who, where, when, which, why, how",
        second_person_words="you",
        about_chat="(?:did|have) (?:i|we) (?:ask|talk|discuss)\\w*, (?:i|we) (?:asked|talked|discussed)",
        pronouns="it they that this those these he she",
        request_objects="tell me, give me, show me, write me",
        second_person="you your yours yourself",
        requests="""(?:please )?(?:tell|give|show|help) me, (?:can|could|would|do|did) you,
        (?:should|can|do|did) i,
        (?:please )?(?:explain|recommend|suggest|describe|write|translate|summari[sz]e),
        (?:what|how|where|why|who|which|when) (?:should|can|could|do|does|did|is|are|would), what['’]?s""",
        assertions="""i(?:['’]?m| am)(?! (?:\\w+ )?(?:curious|wondering|glad|happy|sure|sorry|looking)),
        i (?:have|hate|can['’]?t|cannot|never)""",
        subordinators="if when what where how whether why should can could would do did will may must",
        retractions="""scratch that, never ?mind, any ?more, no longer, kidding, joking, jk, changed my mind,
        fell through, cancell?ed, called (?:it )?off, so i thought, ^not, ^actually, ^no wait,
        ^(?:but|however)(?=.*(?:\\b(?:not|no|never)|n['’]t)\\b)""",
        relations="""mother mom mum mommy, father dad daddy, sister, brother, wife, husband, partner,
        girlfriend, boyfriend, fiancee fiancée fiance fiancé, son, daughter, baby,
        grandmother grandma granny nan, grandfather grandpa grandad, aunt, uncle, cousin, niece, nephew,
        boss manager, roommate flatmate, neighbor neighbour, therapist, dog puppy pup, cat kitten, horse pony,
        rabbit bunny, parrot, hamster, snake, turtle tortoise""",
        naming="is called, is named, called, named, is",
        assistant_references="""did you, you said, you told, you gave, you suggested, you recommended,
        you wrote""",
        history_references="he, him, his, she, her, they, them, their, ^and, ^what about, ^how about",
        weak_history_references="it, its, that, this, those, these, there",
        personal_patterns="""my, our, remember, remind me, i am, i'm, i was, i have, i've, did i,
        am i, have i, was i, (?<!how )do i, (?<!how )should i, did we, do we, have we""",
        small_talk="""absolutely afternoon agree ah aha ahh almost alright amazing anyone anyway appreciate aw
        awesome back brb bro buddy busy bye catch cheers chat ciao come continue cool course cya day dear
        definitely dude enjoy evening everything exactly excellent fair fantastic far farewell feel fine
        friend fun funny get glad gm gn go good goodbye goodnight gotcha gotta great greetings guess ha haha
        happen happy hear hehe hello help helpful hey heya hi hiya hm hmm hope howdy huh indeed interesting
        keep kind kk know later let life like lmao lol long look lot love lovely make man mate matter maybe
        mean meet mind miss morning much nah never nevermind new next nice night nope nothing noted now np oh
        ok okay one oops perfect please pleasure pretty problem ready really right say see sense sleep soon
        sorry sound speak start still stuff sup super sure sweet take care talk test thank thing think thx
        time today tomorrow tonight totally true ttyl ty u ugh um understand understood wait wassup weekend
        welcome well whats wonderful worry wow ya yay yeah yep yes yo yup""",
    ),
    "de": Language(
        "German",
        time_questions="wann, wie lange, welchem jahr, welchem monat, welchem tag",
        time_words="""gestern vorgestern heute morgen neulich wochenende woche wochen monat monaten jahr
        jahren montag dienstag mittwoch donnerstag freitag samstag sonntag""",
        first_person_words="ich mein meine meinen meinem meiner meines mir mich wir uns unser unsere",
        question_words="was, wer, wo, wann, welche, warum, wie",
        second_person_words="du, dir",
        second_person="du dir dich dein deine deinen deinem deiner",
        relations="""mutter mama, vater papa, schwester, bruder, tochter, sohn, oma großmutter, opa großvater,
        tante, onkel, chef chefin, hund hündin welpe, katze kater, pferd""",
        pronouns="das es er sie",
        assertions="ich (?:bin|habe|hasse|vertrage)",
        retractions="doch nicht, nicht mehr, abgesagt, scherz, ^aber(?=.*\\b(?:nicht|kein))",
        naming="heißt, namens",
        assistant_references="hast du, du hast, sagtest du",
        history_references="er, ihn, ihm, seine, sie, ihr, ihre, ^und",
        weak_history_references="es, dort, dazu, davon, damit",
        small_talk="""abend ach aha bald bitte ciao cool dank danke entschuldigung gehen geht gehts genau gern
        gerne grüß gut haha hallo hey hi hilft hm interessant ja klar läuft los moin morgen na nacht nein nett
        ok okay passt perfekt prima s schlaf schön servus später stimmt super tag toll tschüss verstehe vielen
        schade wiedersehen wissen wochenende""",
    ),
    "es": Language(
        "Spanish",
        time_questions="cuándo, cuánto tiempo",
        time_words="ayer hoy mañana anoche semana semanas mes meses año años",
        first_person_words="yo mi mis me nosotros nuestro nuestra",
        history_references="él, ella, ellos, ellas, su, sus, eso, allí, ^y",
        small_talk="adiós bien buenas buenos cómo días gracias hola luego muchas noches tal tardes vale",
    ),
    "fr": Language(
        "French",
        time_questions="quand, combien de temps",
        time_words="hier aujourd demain semaine semaines mois an ans année",
        first_person_words="je mon ma mes moi j nous notre",
        history_references="il, elle, ils, elles, son, sa, ses, leur, cela, là, ^et",
        small_talk="accord beaucoup bien bonjour bonne bonsoir ça comment merci non nuit oui revoir salut va",
    ),
    "it": Language(
        "Italian",
        time_questions="quando, quanto tempo",
        time_words="ieri oggi domani settimana settimane mese mesi anno anni",
        first_person_words="io mio mia miei mie mi noi nostro",
        history_references="lui, lei, loro, suo, sua, lì, ^e",
        small_talk="arrivederci bene buonanotte buonasera buongiorno ciao grazie mille sì va",
    ),
    "pt": Language(
        "Portuguese",
        time_questions="quando, quanto tempo",
        time_words="ontem hoje amanhã semana semanas mês meses ano anos",
        first_person_words="eu meu minha meus minhas nós nosso",
        history_references="ele, ela, eles, elas, dele, dela, isso, lá, ^e",
        small_talk="bem boa bom dia noite obrigada obrigado oi olá sim tarde tchau tudo",
    ),
    "ru": Language(
        "Russian",
        time_questions="когда, как долго",
        time_words="вчера сегодня завтра назад неделе неделю месяц месяце год году лет",
        first_person_words="я мой моя моё мои мою моего моей меня мне мы наш",
        history_references="он, она, они, его, её, ее, их, это, там, ^а",
        small_talk="вечер дела день доброе добрый здравствуйте ладно пока привет спасибо утро",
    ),
    "zh": Language(
        "Chinese",
        has_stemmer=False,
        stop_words="的 了 是 我 你 吗 呢",
        small_talk="你好 您好 谢谢 再见 好的 晚安",
    ),
    "ja": Language(
        "Japanese",
        has_stemmer=False,
        stop_words="です ます",
        small_talk="こんにちは こんばんは おはよう ありがとう おやすみ",
    ),
    "ko": Language("Korean", has_stemmer=False, stop_words="", small_talk="안녕 안녕하세요 감사합니다"),
    "ar": Language("Arabic", stop_words=""),
    "da": Language("Danish"),
    "el": Language("Greek", stop_words=""),
    "fi": Language("Finnish"),
    "hu": Language("Hungarian"),
    "nl": Language("Dutch"),
    "no": Language("Norwegian"),
    "ro": Language("Romanian", stop_words=""),
    "sv": Language("Swedish"),
    "tr": Language("Turkish", stop_words=""),
    "other": Language("Another language", has_stemmer=False, stop_words=""),
}


def get_languages(codes: Sequence[str]) -> list[Language]:
    if unknown_codes := [code for code in codes if code not in LANGUAGES]:
        raise InvalidInputError(
            f"Bad setting languages: {unknown_codes[0]!r} is not one of {', '.join(LANGUAGES)}."
        )
    return [LANGUAGES[code] for code in dict.fromkeys(codes)]


def get_stop_words(code: str) -> str:
    if (stop_words := LANGUAGES[code].stop_words) is not None:
        return stop_words
    return str(tomllib.loads(files(__package__).joinpath("stop_words.toml").read_text("utf-8"))[code])


def get_embedding_settings(codes: Sequence[str]) -> dict[str, str]:
    """Return the `[embedding]` settings for the language `codes`. The default model supports only English."""
    if get_languages(codes) == [LANGUAGES["en"]]:
        return {}
    return {"backend": "sentence-transformers", "model": MULTILINGUAL_MODEL}
