"""The kinds of private data that are known by their form.

Each has two patterns. The `hint` is loose, and RE2 runs it over a whole column. Only the texts that it lets
through meet the exact pattern, which needs Python's lookaround. Every repeat in an exact pattern is bounded,
or cannot start again within what it has consumed, so time stays linear in the text.
"""
# ruff: noqa: RUF001  (the full-width signs are meant)

import ipaddress
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

KindName = Literal["email", "phone", "card", "ip", "secret"]


class Detector(NamedTuple):
    hint: str
    exact: str  # what is private is the last group that matched, or else the whole match
    confirms: Callable[[re.Match[str]], bool] = bool

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        pattern, start = re.compile(self.exact), 0
        while found := pattern.search(text, start):
            if self.confirms(found):
                yield found.span(found.lastindex or 0)
                start = found.end()
            else:
                start = found.start() + 1


# Chinese, Japanese, Korean and Thai put words right beside an address or a number.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_ALNUM = rf"[^\W_{_UNSPACED}]"
_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f])"
# Text that quotes JSON has \n as two characters, and the n is no part of what follows it.
_START = rf"(?:(?<!{_ALNUM})(?!(?<=\\)[nrt])|(?<=\\[nrt]))"
# A number that is not part of a word, a price, a decimal or a longer dotted number.
_NUMBER_START = rf"(?=[\d(+]){_START}(?<!\d\.)(?<![$€£¥₹])"
_NUMBER_END = rf"(?!{_ALNUM}|\.\d)"
_GAP = r"[ \xa0\u202f\u2010-\u2013.\-－]"
_DIGIT = "[0-9０-９]"


def _digits(text: str) -> str:
    return "".join(str(int(each)) for each in text if each.isdecimal())


def _follows(found: re.Match[str], cue: str) -> bool:
    return bool(re.search(f"(?i)(?:{cue})$", found.string[max(found.start() - 48, 0) : found.start()]))


def _is_operand(found: re.Match[str]) -> bool:
    """Whether the number stands in a sum, or among the groups of a UUID."""
    after = found.string[found.end() : found.end() + 16]
    return bool(re.match(r" ?[=*×÷^] ?-?\d|(?i:-[0-9a-f]{4}-|-[0-9a-f]{12})", after)) or _follows(
        found, r"\d ?[=*×÷^] ?|\d\+|[0-9a-f]{8}-(?:[0-9a-f]{4}-){0,3}"
    )


_EMAIL = Detector(
    r"\S(?:@|＠|%40)\S",
    rf"(?:{_START}(?<!_){_WORD}++(?:[.'+%&-]{{1,3}}(?!(?<=%)40){_WORD}++){{0,12}}+[.+-]?|[{_UNSPACED}]{{1,8}}+)"
    rf"(?:@|＠|%40)(?:(?:{_ALNUM}|-){{1,63}}+\.){{1,8}}(?:xn--[a-z0-9]++|{_LETTER}{{2,24}})",
    # logo@2x.png is a picture, and git@github.com is everyone's.
    lambda found: not re.search(r"(?i)^git@|@\d+x\.\w+$", found[0]),
)

# The first digits of each network's numbers, and their lengths.
_ISSUED = (
    r"4\d{12}|3[47]\d{13}|3[0689]\d{12}|(?:[456]\d|3[05689]|2[2-7])\d{14}|(?:4\d|6\d|5[06-8]|35|22)\d{17}"
)


def passes_luhn(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(each), 10)) for each in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def _is_card(found: re.Match[str]) -> bool:
    digits = _digits(found[0])
    return bool(re.fullmatch(_ISSUED, digits)) and passes_luhn(digits) and not _is_operand(found)


_CARD_GAP = rf"(?:{_GAP}{{1,3}}|\n)"
_CARD_HINT = rf"{_DIGIT}{{4}}(?:[^0-9A-Za-z]{{0,3}}{_DIGIT}{{2}}){{4}}"
# Three more digits are the end of a long number, or else the security code after a usual one.
_LONG_CARD = Detector(
    _CARD_HINT, rf"{_NUMBER_START}(?:\d{{4}}{_CARD_GAP}){{4}}\d{{3}}{_NUMBER_END}", _is_card
)
_CARD = Detector(
    _CARD_HINT,
    rf"{_NUMBER_START}(?:\d{{13,19}}|\d{{4}}{_CARD_GAP}\d{{6}}{_CARD_GAP}\d{{4,5}}"
    rf"|(?:\d{{4}}{_CARD_GAP}?){{3}}\d{{1,4}}){_NUMBER_END}",
    _is_card,
)

_DATE = r"\d\d[-./ ]\d\d[-./ ](?:19|20)\d\d\b|(?:19|20)\d\d[-./ ]\d\d[-./ ]\d\d\b|\d\d\.\d\d ?- ?\d\d\.\d\d"
_PHONE_CUE = (
    r"(?:phone|\btel\b|\btel[eé][fp]|mobile|\bcell|\bfax|whatsapp|\bcall\b|\bdial\b"
    r"|\b(?:text|reach|contact) (?:me|us)|\b(?:my|his|her|their|contact|whose) number"
    r"|电话|手机|電話|携帯|전화)"
    r"(?:(?!order|account|ticket|case|serial|imei|\bid\b)[^\d.!?]|(?<=tel)\.){0,30}"
)
_PHONE_FORMS = (
    r"\+(?!\d+\.\d+$)(?=(?:\D*\d){10})[1-9].*",  # international, and no decimal
    r"(?:1\D)?(?:\(\d{3}\)\D?|\d{3}[^\d ])\d{3}\D\d{4}|(?:1 )?[2-9]\d\d \d{3}\D\d{4}",  # North America
    r"(?=(?:\D*\d){10,12}$)(?!\d+\.\d+$)\(?0[1-9].*",  # national, after the trunk prefix 0
    r"(?=(?:\D*\d){11})00[1-9]\d{0,2}\D.*",  # international, after 00
    r"1[3-9]\d(?:\D\d{4}\D\d{4}|\d{4}(?!0000)\d{4})",  # mobiles in China
    r"\(\d\d\) ?\d{4,5}\D\d{4}",  # Brazil, Mexico and Australia
)


def _is_phone(found: re.Match[str]) -> bool:
    number = re.sub(r"\d", lambda digit: str(int(digit[0])), found[0])
    if not 7 <= len(_digits(number)) <= 15 or re.match(_DATE, number) or _is_operand(found):
        return False
    if _follows(found, r"isbn\D{0,8}(?:1[03]\D{1,3})?(?:97[89]-)?"):
        return False
    if any(re.fullmatch(form, number) for form in _PHONE_FORMS):
        return True
    is_amount = re.fullmatch(r"\d+\.\d+|\d{1,3}(?:\.\d{3})+|(?:19|20)\d\d\D(?:19|20)\d\d", number)
    return not is_amount and _follows(found, _PHONE_CUE)


_PHONE_HINT = rf"{_DIGIT}(?:[^0-9A-Za-z:,]{{0,2}}{_DIGIT}){{6}}"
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
    r"|pypi-|shpat_|dop_v1_|SG\."
)
_ISSUED_KEY = Detector(
    rf"(?:{_KEY_PREFIXES}|eyJ){_KEY}{{8}}|A[KS]IA[0-9A-Z]{{16}}|PRIVATE KEY|hooks\.slack\.com",
    # A key's body may hold a line break as JSON spells it, and one that was cut short has no last line.
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
    r"(?:(?:[^-]|-(?!----)){0,8000}+-----END [A-Z ]{1,40}-----|(?:(?:\s|\\[nr])*+[A-Za-z0-9+/=]{16,}+)*+)"
    rf"|{_START}(?<!-)(?:(?:{_KEY_PREFIXES})(?={_KEY}{{0,64}}?[0-9A-Z]|[a-z]{{20}}){_KEY}{{16,}}+(?:\.{_KEY}{{16,}}+)?"
    rf"|A[KS]IA[0-9A-Z]{{16}}|(?<![._])eyJ{_KEY}{{8,}}+\.{_KEY}{{8,}}+\.{_KEY}*+"
    r"|hooks\.slack\.com/services/([A-Za-z0-9/]{20,}+))",
)

_TOKEN_LABEL = "api[ _-]?key|secret(?:[ _-]?key)?|access[ _-]?key|token"
_PASSWORD_LABEL = "passwor[dt]|passwd|passphrase|contraseña|mot de passe|密码|密碼|パスワード"
_IS = r"""\\?["']?(?: ?[:=] {0,3}| is:? |[是は]?：|[是は])\\?["'`]?"""
_LABELLED_SECRET = Detector(
    rf"(?i:(?:{_TOKEN_LABEL}|{_PASSWORD_LABEL})\W{{0,2}}(?: ?[:=]| is|[：是は])|bearer |: basic )|://[^\s/]*@",
    r"""://[^\s/:@"\\]{0,64}:([^\s/@"\\<{$]{3,128})@"""
    rf"|(?i:(?:{_TOKEN_LABEL}){_IS}|bearer |authorization: basic )"
    r"(?=[A-Za-z_+/.-]{0,64}[0-9])([A-Za-z0-9_+/.~-]{15,}[A-Za-z0-9_+/-]=*)(?![\w(])"
    # A password has a digit or a sign, which tells it from "the password is wrong", and from code.
    rf"|(?i:{_PASSWORD_LABEL}){_IS}(?![$<{{*%])(?=[A-Za-z_.-]{{0,64}}(?:[0-9@#$%^&*]|![!-~]))"
    r"(?a:([\w@#$%^&*!+=/?~.-]{5,127}[\w@#$%^&*!+=])(?![\w(\[]))",
)

# In the order in which they run: a URL's password looks like an address, and a card holds a phone number.
DETECTORS: dict[KindName, tuple[Detector, ...]] = {
    "secret": (_ISSUED_KEY, _LABELLED_SECRET),
    "email": (_EMAIL,),
    "card": (_LONG_CARD, _CARD),
    "ip": (_IP,),
    "phone": (_TEN_DIGIT_PHONE, _PHONE),
}
