"""Detection and redaction of secrets in chat text.

Every quantifier is bounded or anchored, so matching is linear.
"""

import re
from collections.abc import Callable

PLACEHOLDER = "[secret]"

_PASSWORD_LABEL = (
    r"pass[ _-]?(?:word|phrase|code)s?|passwd|pwd?|contraseña|mot de passe|passwort|kennwort|senha|wachtwoord"
    r"|hasło|пароль"
)
_PASSWORD_PHRASE = r"(?:my|y?our|the) (?:\w{1,20} )?password"
_KEY_LABEL = r"(?:api|access|secret|private|license|licence|auth|recovery|wi-?fi|ssh)[ _-]?key|token|secret"
_CODE_LABEL = (
    r"pin|cvv|cvc|otp|ssn|social security number"
    r"|(?:pin|pass|door|gate|alarm|safe|garage|lock|access|security|backup|recovery|verification|2fa)"
    r"[ _-]?code"
)
_DIGITS = r"[\"']?(?P<secret>\d(?:[ -]?\d){2,15})\b"
# A label starts a word, or a camelCase part of one. The long labels are unambiguous anywhere in a word.
_LABEL_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z]))|(?=passw|passphrase|token|secret|apikey))"
# The text between a label and its value, as in "password for the router is: ".
_COPULA = r"(?:is|was|are|to|es|est|ist|lautet|é|è)\b"
_SEPARATOR = (
    r"(?! (?:manager|polic|reset|field|hash))"
    r"(?:[\"'*]{0,2} {0,3}[:=]>?\*{0,2}|\*{0,2} {1,20}\|(?= {1,3}\S{0,60}\d)|'s"
    rf"|(?P<qualifier>(?: [\w'’.@-]{{1,30}}){{0,6}}?) {_COPULA}(?: now| still| just)?:?)\s{{1,3}}"
)
_TIGHT_SEPARATOR = r"[\"']?[:=：]"
_VALUE = (
    r"(?!\[secret\])"
    r"(?P<secret>\"[^\"\n]{1,200}\"|'[^'\n]{1,200}'|`[^`\n]{1,200}`|“[^”\n]{1,200}”|\S*[^\s.,;)])"
)
_CLAUSE_END = re.compile(r"[.,;!)]? {0,3}(?:$|\n)|[.,;] | (?:btw|lol|if|in case|and|but|so)\b")
# Type names, constants and variable names that follow a label in source code.
_CODE_WORDS = r"str|string|text|none|null|nil|true|false|undefined|varchar|bool|boolean|(?:\w+_)?password"
# Words that describe a password and are not the password itself.
_DESCRIPTIVE_WORD = re.compile(
    r"(?:\w+-)*(?:\w+(?:ed|ing|ly|ble|less|ous|ful)|\w{4,}(?:ive|ory|ary|ical|ial|ient)"
    r"|not|no|an?|the|too|so|very|in|on|my|it|that|this|what|(?:some|any|no)(?:where|one|body)|t?here|again"
    r"|(?:weak|strong|long|short|hard|new|old|tough|dumb)(?:er|est)?|(?:safe|simple|lame)(?:r|st)?|easier"
    r"|wrong|right|bad|good|better|best|worse|worst|fine|great|ok|okay|(?:in)?(?:secure|correct|valid|active)"
    r"|empty|blank|gone|lost|same|different|stolen|forgotten|hidden|written|broken|taken|(?:un)?known|shown"
    r"|easy|tricky|complex|important|optional|secret|private|public|personal|unique|random|common|similar"
    r"|unsafe|stupid|rubbish|garbage|trash|nonsense|enough|ready|(?:over)?due|obsolete|unset|reset|sent|kept"
    r"|mine|yours|ours|theirs|hers|today|tomorrow|(?:lower|upper)case|plaintext|(?:alpha)?numeric|default"
    r"|huge|tiny|big|small|insane|crazy|crap|shit|lousy|poor|fake|real|clear|dead|stale|gibberish|weird|odd"
    r"|perfect|nice|cool|funny|solid|decent|awesome|excellent|ancient|fresh|null|void|unclear|absent|present"
    rf"|work|{_CODE_WORDS})",
    re.IGNORECASE,
)
# In "the password for the router is" the value is the password's; in "the password screen is" it is not.
_OWNER_QUALIFIER = re.compile(
    r"$| (?:for|to|of|on|at|in|i|we|here|there|now|de|du|del|para|pour|für|voor)\b", re.I
)
_LOCK = re.compile(r"(?i)\b(?:safe|(?:pad)?lock(?:er|box)?|vault|door|gate|shed|bike|\w*case|luggage)\b")

# An identifier in code or configuration that contains a label, then its value.
_ASSIGNMENT = (
    r"(?i)(?<![\w.-])(?=[\w.-]{0,80}?(?:pass|pw|psk|key|token|secret|cred|auth))"
    r"(?P<flag>--)?(?P<name>[\w.-]{1,100}+)"
    r"(?::[ ]?(?:str|string)(?= ?=))?"  # a type annotation
    r"(?P<link>\r?\n[ \t]{1,40}value: |\((?=[\"'])"  # Kubernetes `env`; a call
    r"|\\?[\"']?\]?[ \t]{0,20}(?:=>|:=|[:=])[ \t]{0,20}|>|[\"'], ?(?=[\"'])|(?(flag) (?!-)|(?!)))"
    r"(?P<secret>\\\"[^\"\n]{1,4000}+\"|\"(?:[^\"\\\n]|\\.){1,4000}+\"|'[^'\n]{1,4000}+'"
    r"|(?![{\[])(?:(?![&;,?]\w{1,40}=|</)[^\s\"'])+(?<![.,;)}\]]))"
)
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_NAME = re.compile(
    r"pass ?(?:word|wd|phrase|code)|\b(?:pwd?|psk)\b|(?:\w |\b(?:db|pg|ssh|smtp|admin))pass\b"
)
_KEY_NAME = re.compile(
    r"(?:token|secret|cred(?:ential)?)s?\b|\bauth$|\w keys?\b"
    r"|(?:api|access|secret|private|auth|app|master|license|signing|encryption)key"
)
# Names of something about a secret, and keys that are none.
_PUBLIC_NAME = re.compile(
    r"\b(?:file|path|dir|url|uri|endpoint|name|type|id|length|count|limit|ttl|expiry|expires|at|policy|hint|field"
    r"|label|header|required|enabled)$"
    r"|\b(?:public|primary|foreign|sort|partition|cache|idempotency|object|row|issue) key"
)
_KEY_PREFIXES = (
    r"[sr]k[-_]|gh[pousr]_|github_pat_|gl(?:pat|ptt|rt|dt)-|xox[a-z]-|xapp-|hf_|gsk_|xai-|npm_|pypi-|whsec_|AIza"
    r"|GOCSPX-|pplx-|nvapi-|tvly-|r8_|do[opr]_v1_|dckr_pat_|shp(?:at|ca|pa|ss)_|lin_api_|ntn_|sbp_|tskey-"
    r"|AGE-SECRET-KEY-|PMAK-|hv[sb]\.|ya29\.|SG\.[\w-]{22}\."
)


def _looks_random(value: str) -> bool:
    return bool(re.search(r"\d|[^\W\d][!@#$%^&*_+=]|[a-z][A-Z]", value)) and not re.match(
        r"[\w.]+[(\[]", value
    )


def _is_password(match: re.Match[str]) -> bool:
    value = match["secret"]
    if value[0] in "\"'`“" or (len(value) >= 4 and _looks_random(value)):
        return True
    is_plain_word = re.fullmatch(r"[\w-]{4,}", value) and not _DESCRIPTIVE_WORD.fullmatch(value)
    is_statement = not match["link"].rstrip().endswith(" to") and _OWNER_QUALIFIER.match(
        match["qualifier"] or ""
    )
    return bool(is_plain_word and is_statement and _CLAUSE_END.match(match.string, match.end()))


def _is_key(match: re.Match[str]) -> bool:
    value = match["secret"]
    return len(value) >= 8 and " " not in value and _looks_random(value) and bool(re.search(r"\d", value))


def _is_assigned_secret(match: re.Match[str]) -> bool:
    name, link, value = match["name"], match["link"], match["secret"].strip("\\\"'")
    parts = " ".join(_NAME_PART.findall(name)).lower()
    is_reference = re.match(r"\$[({A-Z]|[{<\[]|[\w.]+[(\[]|[A-Za-z_]+(?:\.[A-Za-z_]+)+$", value)
    if is_reference or _PUBLIC_NAME.search(parts):
        return False
    if link == "(" and not re.search(r"\b(?:set|with) ", parts):
        return False  # the argument of a getter is the name of a secret
    is_random = _looks_random(value)
    if _PASSWORD_NAME.search(parts):
        is_literal = link in ("=", ">") or value != match["secret"]
        is_setting = " " in parts and link != " " and not _DESCRIPTIVE_WORD.fullmatch(value)
        is_code = re.fullmatch(_CODE_WORDS, value, re.IGNORECASE)
        return len(value) >= 4 and (is_random or (not is_code and (is_literal or is_setting)))
    is_opaque = is_random or (len(value) >= 16 and value.isalpha())
    is_identifier = re.fullmatch(r"[a-z]+(?:_[a-z]+)+|[a-z]{2,}(?:[A-Z][a-z]{2,})+|[\d.]{1,11}", value)
    return bool(
        _KEY_NAME.search(parts) and len(value) >= 8 and " " not in value and is_opaque and not is_identifier
    )


def _is_lock_combination(match: re.Match[str]) -> bool:
    """The word also means a mixture, so a lock must be named, or the digits must end a direct statement."""
    if _LOCK.search(match.string, max(0, match.start() - 30), match.start("secret")):
        return True
    return (
        match["link"] != " " and not match["qualifier"] and bool(_CLAUSE_END.match(match.string, match.end()))
    )


def _is_card_number(match: re.Match[str]) -> bool:
    digits = [int(char) for char in reversed(match["secret"]) if char.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _accept_match(match: re.Match[str]) -> bool:
    return True


def _build_labelled_pattern(label: str, value: str = _VALUE, extra_separator: str = "") -> str:
    return rf"(?i){_LABEL_START}(?:{label})(?P<link>{_SEPARATOR}|{_TIGHT_SEPARATOR}{extra_separator}){value}"


# Each rule: a cheap test on the lowered text, the pattern, and a check of the match.
_RULES: list[tuple[re.Pattern[str], re.Pattern[str], Callable[[re.Match[str]], bool]]] = [
    (re.compile(hint), re.compile(pattern), check)
    for hint, pattern, check in [
        (
            "-----begin",
            r"(?s)(?P<secret>-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,50}-----|\Z))",
            _accept_match,
        ),
        ("://", r"://[^\s:/@]{0,100}:(?P<secret>[^\s/]{1,200})@", _accept_match),
        (
            "[-_.]|akia|asia|aiza",
            rf"(?<![\w-])(?P<secret>(?:{_KEY_PREFIXES})(?=[\w-]{{0,60}}[\dA-Z])[\w-]{{12,}}"
            r"|A[KS]IA[A-Z\d]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\d{8,10}:AA[\w-]{33}\b)",
            _accept_match,
        ),
        (
            "bearer |basic ",
            r"(?i)\b(?:bearer|authorization: basic) (?P<secret>[\w.~+/=-]{16,})",
            _accept_match,
        ),
        (
            r"\d\d\d\d",
            r"(?<![\w./-])(?P<secret>[2-6]\d{3}(?:[ -]?\d{4}){3}|3\d{3}[ -]?\d{6}[ -]?\d{5})(?![\w-])",
            _is_card_number,
        ),
        (
            r"hooks\.slack|/api/webhooks",
            r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<secret>[\w/-]{20,})",
            _accept_match,
        ),
        (
            "curl ",
            r"curl [^\n]{0,200}?(?:-u|--user) [\"']?[^\s:]{1,100}:(?P<secret>[^\s\"']+)",
            _accept_match,
        ),
        ("mysql|mariadb", r"(?:mysql|mariadb)[^\n]{0,200}? -p(?P<secret>\S{4,})", _accept_match),
        (
            "sshpass |redis-cli ",
            r"(?:sshpass -p ?|redis-cli [^\n]{0,200}?(?<= )-a )(?P<secret>\S{4,})",
            _accept_match,
        ),
        ("identified ", r"(?i)identified (?:with \w{1,40} )?by (?P<secret>'[^'\n]{1,200}')", _accept_match),
        ("pass|pw|psk|key|token|secret|cred|auth", _ASSIGNMENT, _is_assigned_secret),
        (r"\d\d", _build_labelled_pattern(_CODE_LABEL, _DIGITS, "| (?=\\d{4})"), _accept_match),
        ("combination", _build_labelled_pattern("combination", _DIGITS, "| "), _is_lock_combination),
        (
            "phrase",
            _build_labelled_pattern(
                "(?:seed|recovery|mnemonic) phrase", r"[\"']?(?P<secret>(?:[a-z]{3,8} ){11,23}[a-z]{3,8})"
            ),
            _accept_match,
        ),
        (
            _PASSWORD_LABEL,
            _build_labelled_pattern(_PASSWORD_LABEL, extra_separator=r"| (?=\S{0,30}[^\W\d]\S{0,30}\d)"),
            _is_password,
        ),
        ("pass", rf"(?i)(?<!\S)(?P<secret>\S{{6,64}}) (?:is|as) {_PASSWORD_PHRASE}", _is_key),
        ("pass", rf"(?i)\bis (?P<secret>\S{{6,64}}) (?:still )?{_PASSWORD_PHRASE}", _is_key),
        ("key|token|secret", _build_labelled_pattern(_KEY_LABEL, extra_separator="| "), _is_key),
        (
            "密码|密碼|パスワード|비밀번호",
            r"(?:密码|密碼|パスワード|비밀번호)[是为為は는:： ]{1,3}(?P<secret>[!-~]{4,})",
            _accept_match,
        ),
    ]
]


def redact_secrets(text: str) -> str:
    """Return `text` with each password, PIN, key, token and card number replaced by `[secret]`."""
    lowered = text.lower()
    for hint, pattern, check in _RULES:
        if hint.search(lowered):
            segments, offset = [], 0
            for match in filter(check, pattern.finditer(text)):
                segments.append(text[offset : match.start("secret")])
                offset = match.end("secret")
            text = PLACEHOLDER.join([*segments, text[offset:]])
    return text


def has_secret(text: str) -> bool:
    return redact_secrets(text) != text
