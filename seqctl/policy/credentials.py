"""Finding credentials in text by how they are spelt.

Error text can come from anyone, so every pattern takes linear time: it starts at a fixed word or at the start of
a word, and never scans past the place where its next match could start.
"""

import re
from functools import lru_cache

MASK = "***"

_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|secret|token|credentials?|authorization|cookie|(?<![a-z])pwd|(?:_|^pg|smtp|db)pass|^x_auth"
    r"|(?:api|access|secret|private|signing|encryption|account|admin|master|auth|app|license|subscription)_?key)"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?:_base|_value)?[_\d]*$")
_SECRET_VARIABLE = re.compile(rf"(?:{_SECRET_WORD}|_key|_auth)s?(?![a-z])")
_ABOUT_A_SECRET = re.compile(r"_(?:file|path|dir|sock|name|type|header|prefix|command)$|(?<![a-z])max_")
_SECRET_IN_QUERY = frozenset(
    ("key", "sig", "signature", "x-amz-signature", "x-goog-signature", "auth", "pass")
)
_SECRET_IN_JSON = frozenset(("auth", "pass"))

# A name and what joins it to its value, as in NAME=, "name": , --name , '--name', , ('name', and <name>.
_NAME = re.compile(
    r"""(?<![\w-])(?P<name>(?i:api\ key\b)|[\w-]++)
        (?P<joint> (?:\\?["']\]?)?[ \t]*+(?:=>|=(?!=)|:(?!:))[ \t]*+ | ["'],\ ?(?=b?["']) | [ ]++ | > )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""b?(?:\\"((?:(?!\\").)*+)|"((?:\\.|[^"\n])*+)|'((?:\\.|[^'\n])*+))""")
_BARE = re.compile(r"(?:\\ |(?![&;,][\w-]{1,40}=|,[\"'])\S)++")
_BARE_IN_QUERY = re.compile(r"[^\s&\"'<>]++")
_WHOLE_WORD = re.compile(r"\S++")
_ELEMENT_TEXT = re.compile(r"[^<\n]++")
_PARAMETER = re.compile(r"\w{1,30}=[^=\s]")
_HEADER_VALUE = re.compile(r"(?:[^\r\n\"'\\]|(?<==)\"[^\"\n]*+\")++")
_SCHEME = re.compile(
    r"(?:Bearer|Basic|Token|Digest|Negotiate|NTLM|OAuth|Bot|Api-?Key|AWS4[\w-]{0,20}) +", re.I
)
_NO_VALUE = re.compile(r"(?:None|null|[Tt]rue|[Ff]alse|undefined)\b|[{\[(<](?:[\s\"'}\])]|$)")
_CODE = re.compile(r"await |[A-Za-z_][\w.]{0,80}[(\[]")
_WORD = r"[A-Za-z][a-z]{0,14}"
_SENTENCE = re.compile(rf"{_WORD},? [A-Za-z'\"]|\[Errno ")
_LONE_WORD = re.compile(rf"(?:{_WORD}|\d{{1,3}}|['\"]?[^\w\s]{{1,3}}['\"]?)[.,;)]?(?!\S)")
_AFTER_A_FLAG = re.compile(r"(?:-|(?:is|was|or|and|to|not|must|needs|requires|takes|option|flag|with)\b)")

_PORT = r"\d{1,5}(?![^\s/?#,'\")\].:;>])"
# A password may hold @ itself, so it runs to the URL's last one.
_TO_LAST_AT = r"(?:@(?:(?!:/|\?\w{1,40}=)[^\s@'\"])*+(?=@))*+(?=@)"
# Each shape is (words of which a match holds one, a pattern whose first group is kept and whose rest is masked).
_SHAPES = [
    (signs, re.compile(pattern))
    for signs, pattern in (
        # A URL's password, even one with a raw space or slash. A path keeps only one slash of "://".
        (("@",), rf"(://?[^\s:/\[]*+:)(?!{_PORT})(?:(?!:/)[^@\n])*+{_TO_LAST_AT}"),
        # One that starts like a port. In an HTTP URL, host:8080/a@b is a port and a path.
        (("@",), rf"(://[^\s:/\[]*+:)[^\s/@]++{_TO_LAST_AT}"),
        (("@",), rf"((?<!http)(?<!https)://[^\s:/\[]*+:)(?:(?!:/|\?\w{{1,40}}=)[^\s@])++{_TO_LAST_AT}"),
        (("@",), r"(https?://)[\w-]{16,}+(?=@)"),  # a token in place of the user
        # user:password@host/db
        (("@",), r"((?<![^\s'\"])[\w.=-]++:)[^\s@/'\"]++(?=@[\w.-]++(?::\d|/\w|\())"),
        (("bearer ",), rf"(?i:(\b(?<!type=)Bearer ))(?!{_WORD}(?![\w~+/=-]|\.\w))[\w.~+/=-]{{8,}}"),
        (("curl",), r"((?<![\w-])(?:-u|--user|--proxy-user)(?:[ =]|', ')['\"]?[\w.@-]*+:)[^\s'\"]++"),
        (("mysql", "mariadb"), r"((?<=[ '])-p)[^\s'\"]++"),
        (("redis-cli",), r"((?<=[ '])(?:-a|--pass)(?: |', '))[^\s'\"]++"),
        (("sshpass",), r"(sshpass(?: |', ')-p(?: |', ')?)[^\s'\"]++"),
        (("private key",), r"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----).*?(?=-----END|\Z)"),
        (("hooks",), r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]++"),
        (("eyj",), r"()(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"),  # a JSON Web Token
        (("_live_", "ghp_", "ghs_", "xox"), r"\b([sr]k_live_|gh[ps]_|xox[abp]-)[\w-]{10,}+"),
    )
]
_NAME_SIGNS = ("pass", "pwd", "secret", "token", "key", "auth", "cookie", "credential", "sig")
_SIGNS = tuple(dict.fromkeys([*_NAME_SIGNS, *(sign for signs, _ in _SHAPES for sign in signs)]))


def is_secret_variable(name: str) -> bool:
    """Whether an environment variable is named like a secret. PASSWORD_FILE only says where one is."""
    name = name.lower().replace("-", "_")
    return bool(_SECRET_VARIABLE.search(name)) and name != "pwd" and not _ABOUT_A_SECRET.search(name)


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    """SECRET_KEY, X-Api-Key and accessToken are; dedupe_key, token_type and max_tokens are not."""
    if name.isupper() and is_secret_variable(name):
        return True
    return name != "PWD" and bool(_SECRET_NAME.search(re.sub("[- ]", "_", name.lower())))


def password_in(url: str) -> str | None:
    """The password in a value such as that of DATABASE_URL."""
    match = re.match(r"[\w+:]+://[^\s:/]*:([^\s/]+)@", url)
    return match[1] if match else None


def mask_credentials(text: str) -> str:
    lower = text.lower()
    present = {sign for sign in _SIGNS if sign in lower}  # many times cheaper than the patterns
    if not present:
        return text
    for signs, shape in _SHAPES:
        if not present.isdisjoint(signs):
            text = shape.sub(rf"\1{MASK}", text)
    return text if present.isdisjoint(_NAME_SIGNS) else _mask_named_values(text)


def _mask_named_values(text: str) -> str:
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        if named.start() >= done and (span := _secret_after(named)):
            pieces += [text[done : span[0]], MASK]
            done = span[1]
    return "".join([*pieces, text[done:]])


def _secret_after(named: re.Match[str]) -> tuple[int, int] | None:
    """Where the value after a name starts and ends, if it is a secret."""
    text, name, joint, start = named.string, named["name"][-80:], named["joint"], named.end()
    before = text[max(named.start() - 2, 0) : named.start()]
    in_query = before.endswith(("?", "&")) and joint == "="
    in_json = joint[0] in "\\\"'" and ":" in joint and _QUOTED.match(text, start)
    short_names = _SECRET_IN_QUERY if in_query else _SECRET_IN_JSON if in_json else ()
    if not (_is_secret_name(name) or name.lower() in short_names):
        return None
    if not _introduces_a_value(name, joint, before, text, start):
        return None
    if quoted := _QUOTED.match(text, start):
        start, end = quoted.span(quoted.lastindex or 0)
        scheme = _SCHEME.match(text, start, end)
        return (scheme.end() if scheme else start, end) if end > start else None
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()
    if joint == ">":
        pattern = _ELEMENT_TEXT
    elif name.lower().endswith("cookie") or (scheme and _PARAMETER.match(text, start)):
        pattern = _HEADER_VALUE
    else:
        pattern = _BARE_IN_QUERY if in_query else _WHOLE_WORD if name.isupper() else _BARE
    if (value := pattern.match(text, start)) is None:
        return None
    closing = "" if pattern is _HEADER_VALUE else ".,;)]}'\""
    return start, start + (len(value[0].rstrip(closing)) or len(value[0]))


def _introduces_a_value(name: str, joint: str, before: str, text: str, start: int) -> bool:
    """Tells "password: hunter2" from "invalid token: expired", and a setting from a line of code."""
    if _NO_VALUE.match(text, start):
        return False
    if joint == ">":
        return before.endswith("<")
    if name.startswith("-") and ":" not in joint:
        return "=" in joint or not _AFTER_A_FLAG.match(text, start)
    if joint.isspace():  # SQL's PASSWORD 'x'
        return name.upper() == "PASSWORD" and text.startswith("'", start)
    if "," in joint:  # a header as a pair, but not a list of field names
        return before.startswith(("(", "b")) and ("-" in name or name.lower() in ("authorization", "cookie"))
    if "=" in joint:
        return joint == "=" or not _CODE.match(text, start)
    if (joint[0] != ":" and _QUOTED.match(text, start)) or (
        name.lower().endswith("authorization") and _SCHEME.match(text, start)
    ):
        return True
    in_sentence = (before[:1].isalpha() and before.endswith(" ")) or re.fullmatch(
        r"(?:[A-Z][a-z]+){2,}", name
    )
    is_prose = in_sentence and name.lower() != "password" and _LONE_WORD.match(text, start)
    return not (is_prose or _SENTENCE.match(text, start))
