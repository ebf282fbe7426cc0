"""Fields whose value keeps a message or a whole record out of training."""

import json
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from turnmill.core.blocks import Rating
from turnmill.reading import names
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, LeftOut, setting
from turnmill.reading.values import Path, as_key, first_of

if TYPE_CHECKING:
    from turnmill.reading.layouts.layout import Layout


class Flag(Enum):
    NO_LOSS = auto()
    GOOD = auto()  # the reply is rated good
    REASONING = auto()  # the text is the model's reasoning, and not its reply
    CALLS = auto()  # the reply calls tools, so JSON in place of its text is those calls
    RESULT = auto()  # the text is a tool's, whoever is named as its speaker
    UNCLEAR = auto()
    UNCLEAR_LABEL = auto()  # it may rate the reply, or be a class or a measure


Effect = Flag | LeftOut
# What has one of these stays as context, as does a bad reply. What has another reason to be left out goes.
MASKING = (Flag.NO_LOSS, LeftOut.CUT_OFF, LeftOut.FAILED)

_LONGEST_FLAG = 40
_YES, _NO = r"true|yes|y|1", r"false|no|n|0"
_BAD_WORDS = r"bad|(thumbs?)?down(voted?)?|disliked?|rejected|incorrect|wrong|(un|not)helpful|👎"
_GOOD_WORDS = r"good|(thumbs?)?up(voted?)?|liked?|accepted|approved|correct|helpful|👍"
# A thumb down is often -1.
_BAD = rf"false|0|-1|{_BAD_WORDS}"
_KIND = r"(message|msg|part|comment|content|event|sub)?(type|kind)|visibility|audience|channel"
_RATING = r"(user)?(rating|feedback|vote|thumbs?)"
_NOTICE = (
    r"(system)?(notice|event|notification)(message)?|service|activity|(channel)?(join|leave)|\w+changed?"
)
ERROR = r"(is|has)?error|error(message|msg|str|text)|exception"
_ANYTHING = r"(?s)(?!(false|no|n|0|none|null|nan|n/?a|ok|-|noerrors?)$).+"
# 0 and 1 usually tell the two sides apart. Any other number may stand for a notice or a note.
_OTHER_KIND = r"[2-9]|\d\d"
_PRIVATE = r"(private|internal|whisper)(note|comment|only)?|note|(agents?|staff|admin)only"

# A pattern for the field's plain name, one for its value, and what that does. The first that fits counts.
_Rule = tuple[str, str, Effect]
_TRAIN = r"train(ing|able)?|sft|finetun(e|ing)"
_LEARN = rf"{_TRAIN}|loss|learn(able)?|supervised?"
_FINISH = r"(finish|stop|done)reason"
_STATE = r"status|state"
_MESSAGE_FINISH = rf"{_FINISH}|finish(details)?|incompletedetails|(end|termination)reason"
_STOPPED = r"length|max(output)?tokens|contentfilter|error|incomplete|aborted|interrupted"
# A record's `stop_reason` may be that of a whole run, such as `max_turns`. A message's is its own.
_STOPPED_EARLY = r"\w*(length|max|limit|filter|abort|cancel|interrupt|timeout|safety|recitation|guardrail)\w*"


def _against(verbs: str) -> tuple[_Rule, ...]:
    """The flags that are spelled with one of these words, such as `should_train` and `skip_training`."""
    allowing = rf"(is|should|do|can|used?|included?|compute|calculate|has|allow|step)?(for|in|on)?({verbs})"
    refusing = rf"(donot|dont|not?|skip|excluded?|ignore|disable|mask)(for|from|in)?({verbs})(on)?"
    return (
        (rf"{allowing}(on|mask|scale|weight|flag|enabled)?", _NO, Flag.NO_LOSS),
        (refusing, _YES, Flag.NO_LOSS),
    )


_AGAINST_TRAINING = _against(_LEARN)
_RATINGS: tuple[_Rule, ...] = (
    (_RATING, rf"{_BAD_WORDS}|negative|-1", LeftOut.BAD),
    (r"label|quality|verdict|grade", _BAD_WORDS, LeftOut.BAD),
    (_RATING, rf"{_GOOD_WORDS}|positive", Flag.GOOD),
    (r"label|quality|verdict|grade", _GOOD_WORDS, Flag.GOOD),
    (_FINISH, _STOPPED, LeftOut.CUT_OFF),
    (_FINISH, "toolcalls?|tooluse|functioncall", Flag.CALLS),
    *_against(_TRAIN),
    # Whoever opted out may not want their words stored even as context.
    (r"excluded?|opt(ed)?out", _YES, Flag.UNCLEAR),
    (r"(training)?consent", r"false|no", Flag.UNCLEAR),
)
_FAILURES: tuple[_Rule, ...] = (
    (ERROR, _ANYTHING, LeftOut.FAILED),
    (r"(is|was)?(truncated|unfinished|incomplete|interrupted|aborted)", _YES, LeftOut.CUT_OFF),
)
# Of one call to a model. Elsewhere a status may be that of a ticket or an order.
_OF_CALLS: tuple[_Rule, ...] = (
    ("status", r"error|errored|failed|failure|timeout|timedout", LeftOut.FAILED),
    ("status", r"incomplete|truncated|aborted|interrupted", LeftOut.CUT_OFF),
    ("status|(http)?statuscode|httpstatus", r"[45]\d\d", LeftOut.FAILED),
)
_OF_MESSAGES: tuple[_Rule, ...] = (
    (r"(sample|turn|message)?weight|istarget|labels?mask", r"false|0", Flag.NO_LOSS),
    *_AGAINST_TRAINING,
    (_MESSAGE_FINISH, _STOPPED_EARLY, LeftOut.CUT_OFF),
    (rf"(is)?({_PRIVATE})", _YES, LeftOut.PRIVATE),
    (r"(is)?public|(is)?visibleto(customer|user)", _NO, LeftOut.PRIVATE),
    (_KIND, _PRIVATE, LeftOut.PRIVATE),
    (_KIND, r"analysis|(reasoning|thinking|thought)(event|message)?", Flag.REASONING),
    (_KIND, _NOTICE, LeftOut.NOTICE),
    (_KIND, r"(tool|function)(call)?(result|output|response|return)|observation", Flag.RESULT),
    (_KIND, r"toolcallsummary(message)?", Flag.NO_LOSS),  # the program repeats the results as a reply
    (r"(message|msg)(type|kind)", _OTHER_KIND, Flag.UNCLEAR),
    (r"(is)?deleted", _YES, LeftOut.DELETED),
    (r"deleted(at|on)", _ANYTHING, LeftOut.DELETED),
    (r"(is)?(discarded|superseded)", _YES, LeftOut.OTHER_BRANCH),
    (r"(is|was)?(hidden|draft|regenerated|replaced|retracted|system|skip|ignored?)", _YES, Flag.UNCLEAR),
    (r"(is|was)?(visible|selected|current|kept|chosen|accepted|final|active)", r"false|no", Flag.UNCLEAR),
    (_STATE, r"truncated|aborted|interrupted", LeftOut.CUT_OFF),
    (_STATE, r"draft|discarded|superseded|regenerated|deleted", Flag.UNCLEAR),
    *_RATINGS,
    *_FAILURES,
)
_OF_CHAT_MESSAGES: tuple[_Rule, ...] = (
    *_OF_MESSAGES,
    *_OF_CALLS,
    (_STATE, "cancell?ed|stopped|partial|streaming|inprogress|generating", LeftOut.CUT_OFF),
    (r"(is|was)?(cancell?ed|stopped|partial|cutoff)(byuser)?|isstreaming", _YES, LeftOut.CUT_OFF),
    (r"(is|was)?(complete|finished|done)", "false", LeftOut.CUT_OFF),
    (r"(is)?(masked|contextonly|copiedcontext)", _YES, Flag.NO_LOSS),
    ("label", "false", Flag.UNCLEAR_LABEL),
    ("type|kind", _OTHER_KIND, Flag.UNCLEAR),
)
_OF_RECORDS: tuple[_Rule, ...] = (("ktotag", _BAD, LeftOut.BAD), ("ktotag", "true|1", Flag.GOOD), *_RATINGS)
_OF_REPLIES: tuple[_Rule, ...] = (
    ("label", _BAD, Flag.UNCLEAR_LABEL),
    (r"(is|was)?(correct|good|helpful|liked|thumbsup)", r"false|no", Flag.UNCLEAR_LABEL),
    *_FAILURES,
)
_OF_PAIRS: tuple[_Rule, ...] = (
    *_against("loss"),
    ("weight", r"false|0", Flag.UNCLEAR_LABEL),  # it may be that of a parcel
    ("(is)?success(ful)?|ok", "false", LeftOut.FAILED),
    *_OF_CALLS,
)
_OF_TRL: tuple[_Rule, ...] = (
    ("label", "false", LeftOut.BAD),
    ("label", "true", Flag.GOOD),
    ("weight", r"false|0", Flag.NO_LOSS),
)
# Beside a tag that rates the reply, a label is a class. Beside a reward, `done` is said of the whole task.
_OTHER_SENSES = {"label": ("kto_tag",), "done": ("reward", "observation", "action")}
_ANY_NAME = re.compile("|".join(key for key, *_ in _OF_CHAT_MESSAGES + _OF_RECORDS + _OF_REPLIES + _OF_PAIRS))


@lru_cache(maxsize=4096)
def is_flag(key: str) -> bool:
    return bool(_ANY_NAME.fullmatch(plain_name(key)))


def flag_text(value: Any) -> str:
    """One spelling of `False`, `0.0` or `Thumbs Down`. Objects and lists that hold anything are all alike."""
    text = "{}" * bool(value) if isinstance(value, dict | list) else as_key(value) or ""
    text = re.sub(r"\.0+$|(?<=\w)[ _-]", "", text.lower()) if len(text) < _LONGEST_FLAG else text
    return {"t": "true", "f": "false"}.get(text, text)  # as PostgreSQL writes them


def label_effects(value: Any) -> list[Effect]:
    """What a value does in a field that is known to rate a reply, as `fields.label` is."""
    if value is None:
        return []
    text = flag_text(value)
    if re.fullmatch(rf"{_BAD}|no|negative", text):
        return [LeftOut.BAD]
    return [Flag.GOOD] if re.fullmatch(rf"true|1|yes|positive|{_GOOD_WORDS}", text) else []


def is_bad(value: Any) -> bool:
    return LeftOut.BAD in label_effects(value)


def rating_in(effects: Sequence[Effect | None]) -> Rating:
    return Rating.BAD if LeftOut.BAD in effects else Rating.GOOD if Flag.GOOD in effects else Rating.NONE


def is_read_within(key: str) -> bool:
    """Whether a flag may be an object such as `{"type": "cancelled"}`, or have a number for each token."""
    return bool(re.fullmatch(f"{_STATE}|{_MESSAGE_FINISH}", plain_name(key))) or may_forbid_training(key)


def _within(value: dict[str, Any] | list[Any]) -> Any:
    if isinstance(value, dict):
        return first_of(value, ("type", "reason")) or value
    return 0 if value and all(each == 0 for each in value) else value


@lru_cache(maxsize=4096)
def may_forbid_training(key: str) -> bool:
    return any(forbids_training(key, value) for value in (False, True))


def forbids_training(key: str, value: Any, is_part: bool = False) -> bool:
    """For a field deep in a message. Outside a content part, a `weight` or a `loss` of 0 is a measure."""
    if isinstance(value, dict | list) or not is_flag(key):
        return False
    name, text = plain_name(key), flag_text(value)[:_LONGEST_FLAG]
    if name in names.TRAINING_FLAGS:
        return is_part and text in ("false", "0")
    return _effect(name, text, _AGAINST_TRAINING) is not None


def is_unclear(key: str, value: Any) -> bool:
    """Whether a message with this would stop a run."""
    return _effect(plain_name(key), flag_text(value), _OF_CHAT_MESSAGES) == Flag.UNCLEAR


def effect_of_role(role: str | None) -> Effect | None:
    """Some logs give a note, a thought or what the program itself says a role of its own."""
    if flag_text(role) in ("exit", "info", "notice"):
        return LeftOut.NOTICE
    effect = _effect("type", flag_text(role), _OF_MESSAGES)
    return effect if effect in (Flag.REASONING, LeftOut.PRIVATE) else None


def effects_in(holder: dict[str, Any], layout: "Layout", is_message: bool) -> Iterator[Effect]:
    """What the flags of a message or a record do, with those in its metadata."""
    extras_of = layout.message_extras if is_message else layout.record_extras
    metadata = (holder[key] for key in extras_of(holder).get("metadata", ()) if isinstance(holder[key], dict))
    for each in (holder, *metadata):
        for key in extras_of(each).get("flag", ()):
            is_other = any(each.get(beside) is not None for beside in _OTHER_SENSES.get(plain_name(key), ()))
            if not is_other and (effect := effect_of(key, each[key], layout, is_message, each is not holder)):
                yield effect


def effect_of(key: str, value: Any, layout: "Layout", is_message: bool, is_nested: bool) -> Effect | None:
    """Raises AmbiguityError for a flag that only a setting can explain, wherever in a source it is."""
    if isinstance(value, dict | list) and is_read_within(key):
        value = _within(value)
    name, text, source = plain_name(key), flag_text(value), layout.source
    for skipped, given in source.skip.items():
        if plain_name(skipped) == name:
            return LeftOut.SKIPPED if flag_text(given) == text else None
    if is_nested and name in names.TRAINING_FLAGS:
        return None
    rules = _message_rules(layout) if is_message else _record_rules(layout, name, is_nested)
    effect = _effect(name, text[:_LONGEST_FLAG], rules)
    if effect not in (Flag.UNCLEAR, Flag.UNCLEAR_LABEL):
        return effect
    if not layout.is_trained_on:
        return None
    # A step that looks at the field shows that its owner knows of it.
    if any(name in map(plain_name, each.split(".")) for each in layout.wanted if each not in source.keep):
        return None
    if effect == Flag.UNCLEAR_LABEL:
        if is_message and layout.label is not None:
            return None
        remedy = f"marks a reply not to train on, set {setting('fields.label', key)}"
    else:
        typed = text if text in ("true", "false") else json.dumps(as_key(value))
        remedy = f"keeps it out of training, set `skip: {{{key}: {typed}}}`"
    raise AmbiguityError(
        f"has a {'message' if is_message else 'record'} with {text} in {key!r}. If that {remedy}. "
        f"If it is only metadata, set {setting('ignore', [key])}."
    )


def _message_rules(layout: "Layout") -> tuple[_Rule, ...]:
    if layout.ends_in_a_reply or (layout.preset and layout.name == "turns"):
        return _OF_CHAT_MESSAGES
    return _OF_MESSAGES + _OF_CALLS * (layout.speaker == ("role",))


def _record_rules(layout: "Layout", name: str, is_nested: bool) -> tuple[_Rule, ...]:
    if is_nested:
        return _RATINGS + _FAILURES * layout.ends_in_a_reply
    trl = _OF_TRL * is_trl(layout.context, layout.continuation)
    rules = _OF_RECORDS + trl + _OF_REPLIES * layout.ends_in_a_reply + _OF_PAIRS * bool(layout.continuation)
    if layout.label is None:
        return rules
    # The config has said which field rates the reply, or that none does.
    is_replaced = name in ("label", "ktotag") or (name == "weight" and not layout.given.label)
    return () if is_replaced else tuple(rule for rule in rules if rule[2] != Flag.UNCLEAR_LABEL)


@lru_cache(maxsize=4096)
def _effect(name: str, text: str, rules: tuple[_Rule, ...]) -> Effect | None:
    fitting = (does for key, value, does in rules if re.fullmatch(key, name) and re.fullmatch(value, text))
    return next(fitting, None)


def is_trl(context: Sequence[Path] | None, continuation: Path | None) -> bool:
    """Whether a pair is named as in TRL's KTO data, which has a boolean `label` beside it."""
    sides = [plain_name(path[-1]) for path in (*(context or ()), continuation) if path]
    return sides == ["prompt", "completion"]
