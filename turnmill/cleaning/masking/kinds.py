"""The kinds of private data that are known by their form.

Each has two patterns. The `hint` is loose, and RE2 runs it over a whole column. Only what it lets through
meets the exact pattern, which needs Python's lookaround. Every repeat in an exact pattern is bounded, or
cannot start again within what it has consumed, so time stays linear in the text. Both patterns see text
whose escapes are decoded.
"""
# ruff: noqa: RUF001  (the full-width signs are meant)

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

KindName = Literal["email", "phone", "card", "ip", "secret"]
Span = tuple[int, int]


class Detector(NamedTuple):
    hint: str
    exact: str  # what is private is the last group that matched, or else the whole match
    confirms: Callable[[re.Match[str]], bool] = bool
    may_run_on: bool = False  # into a number after a space, as when the next message is merged to it

    def spans(self, text: str, stretches: Iterable[Span]) -> Iterator[Span]:
        """Where the text has private values. Each match starts in one of the ordered stretches."""
        pattern, start = re.compile(self.exact), 0
        for first, stop in stretches:
            while sought := pattern.search(text, max(start, first), stop):
                found, start = pattern.match(text, sought.start()), sought.start() + 1
                while found and not self.confirms(found):
                    space = text.rfind(" ", *found.span()) if self.may_run_on else -1
                    found = pattern.match(text, found.start(), space) if space > 0 else None
                if found:
                    yield found.span(found.lastindex or 0)
                    start = found.end()


# Chinese, Japanese, Korean and Thai put words right beside an address or a number.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_ALNUM = rf"[^\W_{_UNSPACED}]"
_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f])"
_START = rf"(?<!{_ALNUM})"
# A number that is not part of a word, a price, a decimal or a longer dotted number.
# Arabic and Bengali attach small words to a number, and \u066b is the Arabic decimal point.
_IN_NUMBER = rf"[^\W_{_UNSPACED}\u0620-\u064a\u0980-\u09e5]"
_NUMBER_START = rf"(?=[\d(+])(?<!{_IN_NUMBER})(?<!\d[.\u066b])(?<![$€£¥₹])"
_NUMBER_END = rf"(?!{_IN_NUMBER}|[.\u066b]\d)"
_GAP = r"[ \xa0\u202f\u2010-\u2013.\-－]"
# The zeros of the digits that people type: ASCII, Arabic, Persian, Devanagari, Bengali, Thai and full-width.
# All of Unicode's digits would make the hints slow to compile.
ZEROS = (0x30, 0x660, 0x6F0, 0x966, 0x9E6, 0xE50, 0xFF10)
_DIGIT = f"[{''.join(f'{zero:c}-{zero + 9:c}' for zero in ZEROS)}]"


# No phone number or card is shorter.
FEWEST_DIGITS = 7


def digits_of(text: str) -> str:
    digits = re.sub(r"\D", "", text)
    return digits if digits.isascii() else "".join(str(int(each)) for each in digits)


def _follows(found: re.Match[str], cue: str) -> bool:
    return bool(re.search(f"(?i)(?:{cue})$", found.string[max(found.start() - 48, 0) : found.start()]))


def _is_operand(found: re.Match[str]) -> bool:
    """Whether the number stands in a sum, or among the groups of a UUID."""
    after = found.string[found.end() : found.end() + 16]
    return bool(re.match(r" ?[=*×÷^] ?-?\d|(?i:-[0-9a-f]{4}-|-[0-9a-f]{12})", after)) or _follows(
        found, r"\d ?[=*×÷^] ?|\d\+|[0-9a-f]{8}-(?:[0-9a-f]{4}-){0,3}"
    )


_EMAIL = Detector(
    r"[^ ][@＠][^ .]+\.[^ ]",
    rf"(?:{_START}(?<!_){_WORD}++(?:[.'+%&-]{{1,3}}{_WORD}++){{0,12}}+[.+-]?|[{_UNSPACED}]{{1,8}}+)"
    rf"[@＠](?:(?:{_ALNUM}|-){{1,63}}+\.){{1,8}}(?:xn--[a-z0-9]++|{_LETTER}{{2,24}})",
    # logo@2x.png is a picture, and git@github.com is everyone's.
    lambda found: not re.search(r"(?i)^git@|@\d+x\.\w+$", found[0]),
)

# The first digits of each network's numbers, and their lengths. One number in ten passes the Luhn check by
# chance, so the lengths that ids often have need more first digits to agree.
_MAESTRO = "5018|5020|5038|5893|6304|6759|676[1-3]"
_ISSUED = (
    r"4\d{12}|3[47]\d{13}|3[0689]\d{12}|(?:[456]\d|3[015689]|2[2-7]|8[12])\d{14}|(?:1946|8600|9704|9792|9860)\d{12}"
    rf"|(?:4\d|6\d|5[06-8]|3[56]|22|81)\d{{17}}|(?:{_MAESTRO})\d{{8,14}}"
    r"|(?:62\d\d|35[2-8]\d|506[01]|6011|220[0-4])\d{13,14}"
)
_CARD_CUE = r"(?:card|\b(?:visa|maestro|amex|uatp|cc|pan)\b|卡号|カード)(?:\W|_|number|num|no|is){0,8}"


def passes_luhn(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(each), 10)) for each in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def _is_card(found: re.Match[str]) -> bool:
    digits = digits_of(found[0])
    if not passes_luhn(digits) or _is_operand(found):
        return False
    is_airline_card = re.fullmatch(r"1\d{3}\D\d{5}\D\d{6}", found[0])
    return bool(re.fullmatch(_ISSUED, digits) or is_airline_card) or _follows(found, _CARD_CUE)


_CARD_GAP = rf"(?:{_GAP}{{1,3}}|\n)"
_CARD_HINT = rf"(?:^|[^0-9A-Za-z]){_DIGIT}{{4}}(?:[^0-9A-Za-z]{{0,3}}{_DIGIT}){{8}}"
# More digits are the end of a long number, or else the security code or expiry date after a usual one.
_LONG_CARD = Detector(
    _CARD_HINT,
    rf"{_NUMBER_START}(?:\d{{4}}{_CARD_GAP}){{4}}\d{{1,3}}{_NUMBER_END}(?!/\d)",
    lambda found: bool(re.fullmatch(_ISSUED, digits_of(found[0]))) and _is_card(found),
)
_CARD = Detector(
    _CARD_HINT,
    rf"{_NUMBER_START}(?:\d{{12,19}}|\d{{4}}{_CARD_GAP}\d{{5,6}}{_CARD_GAP}\d{{4,6}}"
    rf"|(?:\d{{4}}{_CARD_GAP}?){{2}}\d{{4}}(?:{_CARD_GAP}?\d{{1,4}})?){_NUMBER_END}",
    _is_card,
    may_run_on=True,
)

# The last are years of the Persian, Islamic and Thai calendars, in a date with a month from 1 to 12.
_DATE = (
    r"\d\d[-./ ]\d\d[-./ ](?:19|20)\d\d\b|(?:19|20)\d\d[-./ ]\d\d[-./ ]\d\d\b|\d\d\.\d\d ?- ?\d\d\.\d\d"
    r"|[0-3]\d[-./](?:0\d|1[0-2])[-./](?:13|14|25)\d\d "
)
_PHONE_WORDS = (
    r"(?:phone|\btel\b|\btel[eé][fp]|mobile|\bcell|\bfax|whatsapp|\bcall\b|\bdial\b"
    r"|\b(?:text|reach|contact) (?:me|us)|\b(?:my|his|her|their|contact|whose) number"
    r"|电话|手机|電話|携帯|전화)"
)
_PHONE_CUE = _PHONE_WORDS + r"(?:(?!order|account|ticket|case|serial|imei|\bid\b)[^\d.!?]|(?<=tel)\.){0,30}"
_PHONE_FORMS = (
    r"\(?\+(?!\d+\.\d+$)(?=(?:\D*\d){10})[1-9].*",  # international, and no decimal
    r"(?:1\D)?(?:\(\d{3}\)\D?|\d{3}[^\d ])\d{3}\D\d{4}|(?:1 )?[2-9]\d\d \d{3}\D\d{4}",  # North America
    r"(?=(?:\D*\d){10,12}$)(?!\d+\.\d+$)\(?0[1-9].*",  # national, after the trunk prefix 0
    r"(?=(?:\D*\d){11})00[1-9]\d{0,2}\D.*",  # international, after 00
    r"1[3-9]\d(?:\D\d{4}\D\d{4}|\d{4}(?!0000)\d{4})",  # mobiles in China
    r"\(\d\d\) ?\d{4,5}\D\d{4}",  # Brazil, Mexico and Australia
)


def _is_phone(found: re.Match[str]) -> bool:
    number = found[0] if found[0].isascii() else re.sub(r"\d", lambda digit: digits_of(digit[0]), found[0])
    if not FEWEST_DIGITS <= len(digits_of(number)) <= 15 or re.match(_DATE, number):
        return False
    if not re.fullmatch("|".join(_PHONE_FORMS), number):
        is_amount = re.fullmatch(r"\d+\.\d+|\d{1,3}(?:\.\d{3})+|(?:19|20)\d\d\D(?:19|20)\d\d", number)
        if is_amount or not _follows(found, _PHONE_CUE):
            return False
    return not _is_operand(found) and not _follows(found, r"isbn\D{0,8}(?:1[03]\D{1,3})?(?:97[89]-)?")


# Dates and ids are everywhere in agents' logs, so the hint wants ten digits that stand alone, or a cue.
_NEXT_DIGIT = rf"(?:[^0-9A-Za-z:,]{{0,2}}{_DIGIT})"
_PHONE_HINT = (
    rf"(?:(?:^|[^0-9A-Za-z]){_DIGIT}{_NEXT_DIGIT}{{3}}|(?i:{_PHONE_WORDS}|_tel)[^0-9]*{_DIGIT})"
    rf"{_NEXT_DIGIT}{{6,}}(?:$|[^0-9A-Za-z]|x[0-9])"
)
# The usual ten digits are tried alone first, so that a number beside them is not taken for more of them.
_TEN_DIGIT_PHONE = Detector(
    _PHONE_HINT,
    rf"{_NUMBER_START}(?<!\d-)(?<!\+\d )(?<!\+\d\d )(?<!\+\d\d\d )(?:\+?1{_GAP}?)?"
    rf"(?:\(\d{{3}}\){_GAP}?|\d{{3}}{_GAP})\d{{3}}{_GAP}\d{{4}}(?:(?=x\d)|{_NUMBER_END})(?!-\d)",
    _is_phone,
)
_PHONE = Detector(
    _PHONE_HINT,
    rf"{_NUMBER_START}(?<!\d-)(?:\+\d{{1,3}}{_GAP}?)?(?:\(\+?\d{{1,5}}\){_GAP}?|0\d{{2,4}}/)?\d{{1,15}}+"
    rf"(?:{_GAP}\d{{2,10}}+){{0,5}}{_NUMBER_END}(?![:/-]\d)",
    _is_phone,
    may_run_on=True,
)

_VERSION_CUE = (
    r"(?:\b(?:versions?|ver|v|build|release|firmware|sdk|driver|section|chapter|clause|§)\W{1,4}(?:is |to )?"
    r"|(?:up|down)(?:grad|dat)\w+ (?:\w+ )?(?:to|from) |[=<>~]=|(?<![/.\w])[a-z]+/)"
)
_NETWORK_CUE = r"(?:(?<![a-z])ip|dns|ping|server|address|host|gateway|from|://)\D{0,20}"


def _is_ip(found: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(found[0])
    except ValueError:
        return False
    if (
        address.is_loopback or address.is_reserved or address.is_unspecified
    ):  # these, and netmasks, name no one
        return False
    if address.version == 6:
        return True
    could_be_version = len(found[0]) == len("1.2.3.4") and len(set(address.packed)) > 1
    return not _follows(found, _VERSION_CUE) and (not could_be_version or _follows(found, _NETWORK_CUE))


_IP = Detector(
    r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[23fF][0-9a-fA-F]{3}:[0-9a-fA-F]{0,4}:",
    rf"(?=[0-9fF]){_START}(?<!\d\.)(?:[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}}|(?<!\w\[)(?i:(?:2[0-9a-f]{{3}}|f[cde][0-9a-f]{{2}})"
    rf"(?:::?[0-9a-f]{{1,4}}){{1,7}})){_NUMBER_END}",
    _is_ip,
)

_KEY = "[A-Za-z0-9_-]"
# How the services that issue keys begin them.
_KEY_PREFIXES = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|AIza|ya29\.|hf_|gsk_|npm_"
    r"|pypi-|shpat_|dop_v1_|SG\.|xai-|lsv2_(?:pt|sk)_|ls__|GOCSPX-|1//0"
)
# The keys of AWS, Bedrock and Databricks have bodies of their own.
_SHAPED_KEY = (
    r"A[KS]IA[0-9A-Z]{16}|(?:ABSK|bedrock-api-key-)[A-Za-z0-9+/]{32,}={0,2}|dapi[0-9a-f]{32}(?:-[0-9])?"
)
_ISSUED_KEY = Detector(
    rf"(?:{_KEY_PREFIXES}|eyJ){_KEY}{{8}}|{_SHAPED_KEY}|PRIVATE KEY|hooks\.slack\.com",
    # A private key that was cut short has no last line.
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
    r"(?:(?:[^-]|-(?!----)){0,8000}+-----END [A-Z ]{1,40}-----|(?:\s*+[A-Za-z0-9+/=]{16,}+)*+)"
    rf"|{_START}(?<!-)(?:(?:{_KEY_PREFIXES})(?={_KEY}{{0,64}}?[0-9A-Z]|[a-z]{{20}}){_KEY}{{16,}}+(?:\.{_KEY}{{16,}}+)?"
    rf"|{_SHAPED_KEY}|(?<![._])eyJ{_KEY}{{8,}}+\.{_KEY}{{8,}}+\.{_KEY}*+"
    r"|hooks\.slack\.com/services/([A-Za-z0-9/]{20,}+))",
)

_TOKEN_LABEL = "api[ _.-]?key|secret(?:[ _.-]?key)?|(?:access|account)[ _.-]?key|token"
_PASSWORD_LABEL = (
    "(?:passwor[dt]|passwd|pwd|passphrase|contraseña|mot de passe|密码|密碼|パスワード"
    "|(?:db|ftp|smtp|mail|admin|root|user|redis|mysql)_pass)"
    "(?:[ _-]?(?:confirmation|confirm|again|repeat|new|old|[12]))?"
)
# The name of a field whose whole value is a password.
PASSWORD_NAME = rf"(?i){_PASSWORD_LABEL}$"
# Quotes, Markdown or HTML may close a label, before its colon or after it, and spaces may align its value.
# In XML, the label is the tag around the value.
_CLOSE = r"""(?:["'`\]]|\*\*?|__?|</\w{1,6}>){0,2}"""
_IS = (
    rf"{_CLOSE}(?:[ \t]{{0,40}}(?:=>|:=|[:=])| is:? |[是は]?：|[是は]|>(?=[^<\s]{{1,128}}</))"
    r"(?:(?:\*\*?|__?)(?= )|</\w{1,6}>)?[ \t]{0,40}"
)
_OPEN = r"""(?:["'`]|\*\*|<(?:b|code|strong)>)?"""
_IS_HINT = r"""(?:</\w+>|[\\"'`*_\]\s0-9])*(?:[:=：是は>]| is|,[\s\\]*"value)"""
# An option's value follows a space, or is the next item in a list of arguments.
_AFTER_OPTION = r"""(?: |["'], ?)"""
_AFTER_OPTION_HINT = r"""[ "'\\]"""

_LOGIN = Detector(
    r"://[^\s/]*@|curl(?:\s|$)",
    r"""://[^\s/:@"\\]{0,64}:([^\s/@"\\<{$]{3,128})@"""
    # With nothing after the colon, the user's name is the key.
    r"""|\bcurl\s(?:[^\n|;]|(?<=\\)\n){0,300}?(?<=\s)(?:-u ?|--user[ =])["']?"""
    r"""(?:[^\s:"']{0,64}:([^\s"'`<{$][^\s"'`]{2,127})|([\w-]{16,128}):(?![^\s"']))""",
)
_TOKEN = Detector(
    rf"(?i:(?:{_TOKEN_LABEL}|authorization){_IS_HINT}|bearer "
    rf"|--[a-z-]*(?:{_TOKEN_LABEL}){_AFTER_OPTION_HINT})",
    rf"(?i:(?:{_TOKEN_LABEL}){_IS}|--[a-z-]{{0,20}}(?:{_TOKEN_LABEL}){_AFTER_OPTION}|bearer "
    rf"|authorization{_IS}{_OPEN}(?:basic |token |api-?key |key |bot )?){_OPEN}"
    r"(?=[A-Za-z_+/.-]{0,64}[0-9])([A-Za-z0-9_+/.~-]{15,}[A-Za-z0-9_+/-]=*)(?![\w(])",
)

# What stands for a password in code, schemas, templates, help and forms' errors.
_NO_PASSWORD = re.compile(
    r"\$[A-Z_][A-Z0-9_]*|\$[a-z_]+[0-9]?|(?:\$[{(]|[<{]|%\(|--[a-z]|~?/|[A-Z]:\\).*"
    r"|%\w+%|[*•xX.]+|\[[A-Za-z ]+\]"
    r"|(?i:string|none|null|true|false|required|optional|redacted|hidden|option|flag|argument|parameter"
    r"|(?:(?:your|my|the|new|user)[ _-]?)*pass(?:word)?(?:[ _-]here)?|(?=.* ).*(?:password|required|must ).*)"
)


def could_be_password(value: str) -> bool:
    return len(value) >= 4 and not _NO_PASSWORD.fullmatch(value)


def _is_password(found: re.Match[str]) -> bool:
    label, value = found.string[found.start() : found.start(1)], found[1]
    if not could_be_password(value) or ("=" in label and re.match(r"[a-z_][\w.]*[(\[]", value)):
        return False
    # In an option, a URL, a connection string or a variable of the shell, any word is a password.
    is_setting = label[-1] == "=" and (label.isupper() or _follows(found, r"[;?&]\w{0,20}"))
    if is_setting or label.startswith("--"):
        return True
    # Elsewhere it has a digit or a sign, which tells it from "the password is wrong", and from code.
    return len(value) >= 6 and bool(re.match(r"[A-Za-z_.-]*(?:[0-9@#$%^&*]|![!-~])", value))


_PASSWORD_HINT = rf"(?i:{_PASSWORD_LABEL}{_IS_HINT}|--[a-z-]*{_PASSWORD_LABEL}{_AFTER_OPTION_HINT})"
_BEFORE_PASSWORD = rf"(?i:--[a-z-]{{0,20}}{_PASSWORD_LABEL}(?:=|{_AFTER_OPTION})|{_PASSWORD_LABEL}{_IS})"
_QUOTED_PASSWORD = Detector(
    _PASSWORD_HINT,
    # In `input("Password: ")`, the quote ends a string.
    rf"""{_BEFORE_PASSWORD}(["'`])(?![\s),;+.])((?:(?!\1).){{4,128}}+)(?=\1(?!\w))""",
    lambda found: (
        could_be_password(found[2]) and not (" " in found[2] and " is" in found[0].split(found[1])[0])
    ),
)
# A password ends before the next setting, and before the signs that end a sentence or close what it is in.
_IN_PASSWORD = (
    r"""(?![;&,][\w ]{1,30}=|&#?\w{2,6};|["'`<>|\\()\[\]{}])[!-~]"""
    r"|\([!-'*-~]{0,20}\)|\[\w{0,20}\]|[(\[](?=[!-~])"
)
_PASSWORD = Detector(
    _PASSWORD_HINT,
    rf"{_BEFORE_PASSWORD}{_OPEN}(?![-*(\[])((?:{_IN_PASSWORD}){{1,128}})(?<![.,;:?])(?<!\*\*)(?!(?<=\*)\*)",
    _is_password,
)

# The nouns that may head a list of private values.
SECRET_LABEL = f"{_TOKEN_LABEL}|{_PASSWORD_LABEL}"
NUMBER_LABEL = "card|phone|mobile|fax|whatsapp|(?:call|text|reach) (?:me|us)|电话|手机|電話|전화"

# In the order in which they run: a URL's password looks like an address, and a card holds a phone number.
DETECTORS: dict[KindName, tuple[Detector, ...]] = {
    "secret": (_ISSUED_KEY, _LOGIN, _TOKEN, _QUOTED_PASSWORD, _PASSWORD),
    "email": (_EMAIL,),
    "card": (_LONG_CARD, _CARD),
    "ip": (_IP,),
    "phone": (_TEN_DIGIT_PHONE, _PHONE),
}
