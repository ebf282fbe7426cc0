"""What is known about the names of fields and speakers. Where several fit, the earlier one wins."""

import re
import unicodedata
from enum import Enum, auto
from functools import lru_cache

from turnmill.core.blocks import Role


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """What `Conversation ID`, `conversationId` and `conversation_id` have in common."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def words_of(name: str) -> list[str]:
    """The words of `tool_calls`, `Tool calls` or `toolCalls`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _names(text: str) -> tuple[str, ...]:
    return tuple(plain_name(name) for name in text.split())


def _joined(firsts: str, seconds: str) -> tuple[str, ...]:
    return tuple(first + second for first in _names(firsts) for second in _names(seconds))


RECORDS = _names("data records items rows results examples instances train valid validation dev test")
TURNS = _names("""
    messages conversations conversation utterances turns dialogue dialog dialogues dialogs chat chats log
    chat_messages chat_logs contents transcript meeting_transcripts exchanges utt""")
# A list of two in one of these is a single turn, so it starts with a speaker.
UTTERANCE_LISTS = _names("messages utterances turns dialogue dialog transcript")
# These hold the turns only where the record is nothing else.
WEAK_TURNS = _names("content comments thread data history context")
TRANSCRIPTS = _names("conversation dialogue dialog transcript chat chat_log text content")
CHOSEN = _names("chosen chosen_messages chosen_response chosen_answer response_chosen preferred_output")
REJECTED = _names("""
    rejected rejected_messages rejected_response rejected_answer response_rejected non_preferred_output""")

TEXT = _names("""
    text content message utterance value body msg parts sentence statement comment line transcript dialogue
    message_text message_body message_content utterance_text""")
SPEAKER = _names("""
    role from speaker author sender speaker_role sender_role author_role speaker_type sender_type author_type
    speaker_id speaker_idx spk sender_id author_id speaker_name sender_name author_name speaker_nickname
    interlocutor_id interlocutor participant character actor party who username user_name user user_id
    nickname creator agent name""")
SPEAKER_LISTS = _names("speakers speaker roles role authors senders")
# Beside a role, these tell two people of that role apart.
PERSON = _names("name speaker author sender")
WITHIN_SPEAKER = _names("role type username name login id")

CONVERSATION_ID = _names("""
    conversation_id conv_id convo_id dialogue_id dialog_id chat_id thread_id ticket_id session_id
    message_tree_id conversation_num conversation_number conversation_hash meeting_id call_id case_id""")
# These may as well hold the words.
WEAK_CONVERSATION_ID = _names("conversation dialogue dialog thread ticket session chat")
RECORD_ID = _names("id uuid uid")
POSITION = _names("""
    turn_id turn_index turn_idx turn_number turn_num turn_no turn utterance_index utterance_idx
    message_index message_number seq sequence sequence_number order position index idx utterance_id""")
TIME = _names("""
    timestamp timestamp_ms ts sent_at created_at create_time created_date created datetime date_time
    start_time time""")
DATE = _names("date day")
# Too coarse or too vague to be the order, but rows that go against them are not in file order either.
WEAK_ORDER = _names("date line_number line_no")

PARENT = _names("parent_id parent_message_id parent reply_to reply_to_id in_reply_to in_response_to_tweet_id")
MESSAGE_ID = _names("message_id user_message_id id tweet_id comment_id uuid")
REPLIES = _names("replies children")

CONTEXT = _names(
    "instruction prompt question query problem q input inputs input_text context passage history"
)
# These open a pair only where nothing in CONTEXT does.
WEAK_CONTEXT = _names("""
    user human user_message user_input user_utterance customer request src source source_text text message
    utterance""")
CONTINUATION = _names("""
    output response answer completion continuation reply a outputs target targets tgt target_text
    output_text solution generation assistant assistant_message assistant_response system_response bot
    bot_response gpt ideal""")
# These answer only within a list of exchanges.
WEAK_CONTINUATION = _names("system agent ai")
CHOICES = _names("choices options")
INSTRUCTION_INPUT = _names("input context")
# Beside a pair, these may hold what its reply cannot be given without.
BACKGROUND = _names("""
    text content contexts passages paragraph paragraphs document documents article story evidence background
    definition schema table code""")
SYSTEM_PROMPT = _names("""
    system system_prompt system_message system_instruction system_instructions system_text system_content
    system_msg sys_prompt""")

# Fields that can be neither a speaker nor a reply.
METADATA = _names("""
    id uuid uid idx index url uri link lang language date time timestamp created_at label labels category
    topic domain tags score license source split meta metadata title length tokens emotion sentiment act
    intent type status rating turn_rating""")
# These are metadata until they hold sentences.
WEAK_METADATA = _names("label labels source")

KNOWN: frozenset[str] = frozenset().union(
    RECORDS, TURNS, WEAK_TURNS, TRANSCRIPTS, CHOSEN, REJECTED, TEXT, SPEAKER, SPEAKER_LISTS, CONVERSATION_ID,
    RECORD_ID, POSITION, TIME, DATE, PARENT, MESSAGE_ID, REPLIES, CONTEXT, WEAK_CONTEXT, CONTINUATION,
    SYSTEM_PROMPT, METADATA, WEAK_CONVERSATION_ID,
)  # fmt: skip

ROLES = {
    name: role
    for role, names in {
        Role.SYSTEM: "system developer",
        Role.USER: "user usr human prompter customer client visitor caller end_user",
        Role.ASSISTANT: "assistant gpt chatgpt bot chatbot ai model agent bard bing function_call tool_call",
        Role.TOOL: "tool function observation ipython tool_response tool_result function_response api",
    }.items()
    for name in _names(names)
}

USUAL_SPEAKERS = _names("role from speaker")
# The fields that answer a list of turns whoever spoke last. An `answer` may be that of a quiz about them.
PLAIN_REPLIES = _names("response reply completion output") + _joined(
    "assistant bot model ai agent llm final generated", "response reply answer output text"
)
# When a message was sent. Only those in TIME order rows without a setting.
SENT = (
    *TIME,
    *_joined(
        "created creation inserted sent send posted received message msg",
        "at on time date datetime timestamp",
    ),
    *_joined("date time", "created sent posted received"),
    "date",
)
# A message that stands before the list of the others. CONTEXT's names may too, if the assistant opens it.
OPENING = _names("opening first_mes greeting") + _joined(
    "opening first initial welcome", "message question post"
)
TRAINING_FLAGS = _names("weight loss")
_REASONING = _names("reasoning_content reasoning thinking")
_THOUGHTS = _names("thought thoughts chain_of_thought tool_plan") + _joined(
    "reasoning thinking thought", "text details blocks process trace"
)
OBSERVATIONS = _names("observation observations")
_IMAGES = _names("image images")
_RECORDINGS = _names("audio audios video videos")
_ATTACHMENTS = _names("""
    attachments attachment attachment_url files photo photos picture screenshot screenshots img image_url
    image_urls image_path image_file image_id image_name media media_url uploads experimental_attachments
    file_ids image_base64 image_b64 image_data image_paths has_image has_attachment has_attachments""")
_REWRITTEN = _joined("corrected edited revised improved preferred", "response reply answer output completion")
_METADATA = _names("""
    metadata meta config settings feedback user_feedback annotation response_metadata additional_kwargs
    extra extras provider_specific_fields""")

# What a field may be, by its name, where a layout does not name it. The first records need not show it.
IN_MESSAGE = {
    "speaker": tuple(name for name in SPEAKER if name != "name"),
    "name": ("name",),
    "person": PERSON,
    "text": _names("content text value message utterance parts"),
    "time": (*SENT, *POSITION),
    "variant": _names("variant attempt regeneration swipe version")
    + _joined("variant attempt regeneration candidate sibling", "id index"),
    "order": (*POSITION, *TIME),
    "parent": _names("parent_id parent_message_id parent parent_uuid parent_message_uuid"),
    "refusal": ("refusal",),
    "reasoning": (*_REASONING, *_THOUGHTS, "reasoningsummary"),
    "calls": _names("tool_calls function_call function_calls tool_call tool_uses"),
    "results": OBSERVATIONS + _joined("tool function", "results result outputs output responses response"),
    "mask": ("mask",),
    "system": SYSTEM_PROMPT,
    "tools": _names("tools functions"),
    "api": ("api",),
    "call_id": _names("tool_call_id"),
    "recipient": ("recipient",),
    "image": _IMAGES,
    "recording": _RECORDINGS,
    "attachment": _ATTACHMENTS,
    "metadata": (*_METADATA, "info", "generationinfo"),
}
# The groups that say who sent a message and where it belongs.
ABOUT_MESSAGE = ("speaker", "name", "person", "time", "order", "variant", "parent")
IN_RECORD = {
    "id": (*CONVERSATION_ID, *RECORD_ID, "messageid"),
    "session": CONVERSATION_ID,
    "system": SYSTEM_PROMPT,
    "instructions": _names("instructions preamble developer_message developer_prompt")
    + _joined("bot agent assistant custom", "instructions"),
    "opening": (*OPENING, *CONTEXT[:5], *_names("description description_text body request user_message")),
    "context": _names("instruction input context passage"),
    "history": _names("history chat_history conversation_history previous_messages"),
    "reply": (*PLAIN_REPLIES, *CHOSEN, *_names("answer choices candidates")),
    "rejected": REJECTED,
    "rewrite": _REWRITTEN + _joined("response completion", "2 b"),
    "refusal": ("refusal",),
    "turns": _names("messages conversations"),
    "speaker": USUAL_SPEAKERS,
    "speakers": SPEAKER_LISTS,
    "reasoning": (*_REASONING, *_THOUGHTS),
    "tools": _names("tools functions"),
    "steps": (*IN_MESSAGE["calls"], *IN_MESSAGE["results"], *_names("tool_invocations intermediate_steps")),
    "trace": _names("steps trace trajectory actions agent_steps agent_thoughts tools_used used_tools"),
    "image": _IMAGES,
    "recording": _RECORDINGS,
    "attachment": _ATTACHMENTS,
    "metadata": _METADATA,
}
# What the entries of a log have, and plain conversations do not.
LOGGED = _names("""
    type status error exception model level event trace_id span_id run_type call_type attributes request usage
    custom_id resource_spans""")

# A transcript between these has only speakers with roles, so "Ingredients:" is part of an answer.
PROMPTER_LABELS = _names("human user")
MODEL_LABELS = _names("assistant ai gpt chatgpt")
THIRD_PARTIES = _names("supervisor moderator operator")
NOT_LABELS = _names("""
    note notes nb ps example warning tip hint step option subject re summary total address email phone
    date time duration title topic location url info debug error
    laughs laughter pause silence music applause inaudible crosstalk""")
NAME_PARTICLES = _names("van von de der den del da di du la le al el bin")
LANGUAGES = _names("""
    src source tgt trg target ref en eng de deu fr fra es spa it ita pt por nl nld ru rus zh zho ja jpn ko kor
    ar arb ara hi hin tr tur pl pol cs ces sv swe fi fin ro ron uk ukr vi vie he heb el ell da dan hu hun th
    tha id ind fa fas sw swa""")


class Use(Enum):
    """What the name of a field that is not read says about its value."""

    UNKNOWN = auto()
    METADATA = auto()  # it describes the message, whatever it holds
    HOLDER = auto()  # of metadata, among which a step or reasoning may be
    STEP = auto()  # a tool's call or result
    TRACE = auto()  # it describes the message, unless it has whole calls
    REASONING = auto()
    CODE = auto()  # it need not be a sentence to matter


SOUGHT_IN_METADATA = (Use.STEP, Use.TRACE, Use.REASONING)

# A field describes its message if the last word of its name is one of these, or is the plural of one.
_DESCRIBING = frozenset((*METADATA, *SPEAKER, *_names("""
    key ref hash token signature version path file filename href slug email phone address location city
    country region locale timezone ip browser device os platform client channel app page referrer header
    at on ts day duration latency cost price usage count stat metric logprob embedding vector param option
    model provider engine reason error exception warning stack traceback state stage priority level severity
    kind class format style tone mood subject summary summaries description caption note comment remark
    feedback review reaction eval evaluation grade moderation safety flag filter annotation attr attribute
    property properties segment span frame slot entity entities keyword categories citation reference mention
    quote button suggestion replies team group queue department company organization product
    customer contact assignee owner profile recipient to cc bcc info translation target transliteration html
    preview snippet config setting apis event artifact followup llm disclaimer""")))  # fmt: skip
# These first words mark another version of the text, or what went wrong with it.
_DESCRIBING_FIRST = _names("""
    meta metadata error status html rendered display formatted original translated normalized clean cleaned
    delex delexed masked redacted edited quoted suggested ticket related follow followup retry debug
    guardrail judge parsed""")
_CODE = _names("output result stdout stderr command cmd code script patch diff sql action")
_STEP = re.compile(
    r"(tool|function|mcp)(call|use|invocation|execution|result|response|output|return)s?|observations?"
)
_TRACES = _names("events artifacts tools_used used_tools") + _joined(
    "tool tool_call function_call", "info event events metadata"
)
_NOT_SAID = (*ABOUT_MESSAGE, "image", "recording", "attachment")


@lru_cache(maxsize=4096)
def use_of(key: str) -> Use:
    name = plain_name(key)
    words = words_of(key) or [""]
    if _STEP.fullmatch(name):
        return Use.STEP
    if name in IN_MESSAGE["reasoning"]:
        return Use.REASONING
    if name in IN_MESSAGE["metadata"]:
        return Use.HOLDER
    endings = (each for word in (words[-1], name) for each in (word, word.removesuffix("s")))
    is_describing = words[0] in _DESCRIBING_FIRST or not _DESCRIBING.isdisjoint(endings)
    if name in _TRACES:
        return Use.TRACE
    if is_describing or any(name in IN_MESSAGE[group] for group in _NOT_SAID):
        return Use.METADATA
    return Use.CODE if name in _CODE else Use.UNKNOWN


def is_role(speaker: object) -> bool:
    return plain_name(str(speaker)) in ROLES


def is_reply(name: str) -> bool:
    """Whether a field could answer a list of turns, as `response`, `chosen` and `answer_2` could."""
    return plain_name(name).rstrip("0123456789") in (*CONTINUATION, *CHOSEN, *PLAIN_REPLIES)
