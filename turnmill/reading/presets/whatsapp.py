"""WhatsApp's export of a chat, from Android or iOS, with the dates and times of any locale."""

import re
from collections.abc import Iterator

from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.presets.group_chats import Post, pieces_of
from turnmill.reading.presets.preset import Chat, FilePreset, Numbered, head_lines, text_lines
from turnmill.reading.problems import FileError, LeftOut

# iOS puts one of these before whatever it writes itself, in every language.
_MARKS = "\u200e\u200f"
_AROUND_NAMES = re.compile("[\u202a-\u202e\u2066-\u2069]")
_STAMP = re.compile(
    rf"""
    (?P<mark>[{_MARKS}\ufeff]*) (?P<ios>\[)?
    (?P<date> \d{{1,4}} [{_MARKS}]?[./-]\ ? \d\d? [{_MARKS}]?[./-]\ ? \d{{1,4}} ) [.,\u060c]*\s
    (?P<before>[^\d\[\]]{{0,12}}) (?P<hour>\d\d?) [:.] (?P<minute>\d\d) (?P<second>[:.]\d\d)?
    (?P<after>[^\d\[\]:]{{0,16}}?)
    (?(ios) \]\s | (?: \s[-\u2013]\s | (?(second) :\s | (?!) ) ) )
    """,
    re.VERBOSE,
)
_AFTERNOON = re.compile(r"p\.?\s?m|nachm|abends|下午|晚上|午後|오후|\u0645", re.IGNORECASE)
# A notice may have a colon too, inside the quotes around a group's name.
_SENDER = re.compile(r'([^:"\u201c\u201e\u00ab]{1,60}):(?:\s|$)')
_EDITED = re.compile(
    rf"[{_MARKS}]?<[^<>]{{0,30}}(edit(ed|ó|ad[ao])|bearbeitet|modifi(é|cato)|bewerkt|изменено|düzenlendi)[^<>]{{0,20}}>$"
)
_ATTACHMENT = re.compile(
    r"<(?=[^<>]*[^!-~])[^<>]+>|[A-Z]{3}-\d{8}-WA\d+\S* \([^()]+\)|[\w-]+: https://maps\.google\.com/\S+"
    r"|.{1,200} \((file (attached|allegato)|Datei angehängt|archivo adjunto|arquivo anexado|fichier joint)\)"
    r"|(image|video|audio|sticker|GIF|document|Contact card) omitted|null"
)
_DELETED = (
    *("This message was deleted", "You deleted this message"),
    *("Diese Nachricht wurde gelöscht", "Du hast diese Nachricht gelöscht"),
    *("Se eliminó este mensaje", "Este mensaje fue eliminado", "Eliminaste este mensaje"),
    *("Ce message a été supprimé", "Vous avez supprimé ce message"),
    *("Mensagem apagada", "Esta mensagem foi apagada", "Você apagou esta mensagem"),
    *("Questo messaggio è stato eliminato", "Hai eliminato questo messaggio"),
    *("Dit bericht is verwijderd", "Je hebt dit bericht verwijderd"),
    *("Данное сообщение удалено", "Сообщение удалено", "Bu mesaj silindi", "Pesan ini telah dihapus"),
)
_NOTICE = re.compile(
    r"Missed (group )?(voice|video) call|Verpasster (Sprach|Video)anruf|(POLL|EVENT|UMFRAGE|ENCUESTA):"
    r"|live location shared|Live-Standort wird geteilt\.|Waiting for this message.*"
    r"|Messages and calls are end-to-end encrypted.*"
)
_SIDE_FILES = (
    r"(?i)\.(opus|vcf|pdf|docx?|xlsx?|pptx?|mov|3gp|aac|heic|was|zip)$|-WA\d{4}|(^|/)\d{8}-(?!.*\.txt$)"
)
_MINUTE = 60_000_000


def _fits(file: ShardFile) -> bool:
    """Other transcripts also start their lines with a time, but seldom in a locale's way or with notices."""
    lines = head_lines(file)
    if not lines or not (stamp := _STAMP.match(lines[0])):
        return False
    senders = [_SENDER.match(line, found.end()) for line in lines if (found := _STAMP.match(line))]
    has_notices = not senders[0] or any(_MARKS[0] in line or line.endswith(">") for line in lines)
    is_iso = re.match(r"\[?\d{4}-\d\d-\d\d ", stamp[0])
    is_named = re.search(r"whatsapp|(^|/)_chat\.", file.shard.name, re.IGNORECASE)
    has_senders = 4 * sum(map(bool, senders)) >= min(len(senders), 20)
    return bool(is_named or (has_senders and (has_notices or not is_iso)))


def _read(file: ShardFile) -> Numbered:
    """The file has the order that the phone showed, which its times lack when the phone changes zones."""
    for posts, is_cut in pieces_of(_posts(file)):
        left_out = [post.text for post in posts if isinstance(post.text, LeftOut)]
        said = [{"speaker": each.speaker, "content": each.text} for each in posts if type(each.text) is str]
        name = file.shard.name + f"/{posts[0].number}" * is_cut
        yield posts[0].number, [Chat(messages=said, id=name), *left_out]


def _posts(file: ShardFile) -> Iterator[Post]:
    """Times only have to show the pauses, so days are counted and no locale's date is read."""
    day, date = 0, ""
    for number, stamp, lines in _entries(file):
        day, date = day + (stamp["date"] != date), stamp["date"]
        hour, words = int(stamp["hour"]), stamp["before"] + stamp["after"]
        if _AFTERNOON.search(words) or "a" in words.lower()[-5:]:
            hour = hour % 12 + 12 * bool(_AFTERNOON.search(words))
        time = ((day * 24 + hour) * 60 + int(stamp["minute"])) * _MINUTE
        if sender := _SENDER.match(lines[0]):
            name = _AROUND_NAMES.sub("", sender[1]).strip(_MARKS).removeprefix("~").strip()
            yield Post(time, name, _said([lines[0][sender.end() :], *lines[1:]], stamp), number=number)
        else:
            yield Post(time, None, LeftOut.NOTICE, number=number)


def _entries(file: ShardFile) -> Iterator[tuple[int, re.Match[str], list[str]]]:
    """Each message's line number, time stamp and lines. A stamp of the other style was pasted in."""
    entry: tuple[int, re.Match[str], list[str]] | None = None
    for number, line in text_lines(file):
        stamp = _STAMP.match(line)
        if stamp and (entry is None or stamp["ios"] == entry[1]["ios"]):
            if entry:
                yield entry
            entry = number, stamp, [line[stamp.end() :]]
        elif entry:
            entry[2].append(line)
        elif line.strip():
            raise FileError(f"is no WhatsApp export: line {number} does not start with a date and a time.")
    if entry:
        yield entry


def _said(lines: list[str], stamp: re.Match[str]) -> str | LeftOut:
    text = _EDITED.sub("", _AROUND_NAMES.sub("", "\n".join(lines)).rstrip()).rstrip()
    first, _, rest = text.partition("\n")
    bare = first.strip(_MARKS + " ")
    if bare.removesuffix(".") in _DELETED:
        return LeftOut.DELETED
    if _ATTACHMENT.fullmatch(bare):
        return rest.strip() or LeftOut.ATTACHMENT  # Android puts the caption below
    if stamp["ios"] and _MARKS[0] in stamp["mark"] and _MARKS[0] in text:
        caption = text.partition(_MARKS[0])[0].strip()  # and iOS before, or there a document's name
        return LeftOut.ATTACHMENT if not caption or re.search(r"(•|\.\w{3,4})$", caption) else caption
    if _NOTICE.fullmatch(bare) or (stamp["ios"] and text.startswith(_MARKS[0])):
        return LeftOut.NOTICE
    return text or LeftOut.ATTACHMENT


WHATSAPP = FilePreset("whatsapp", "a WhatsApp export", _fits, _read, _SIDE_FILES)
