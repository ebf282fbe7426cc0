"""Loading a tokenizer, and making of one episode the tokens that a model is fed.

`Encoder` defines those tokens. The trainers call it, and the faster code in `episodes.tokens` must agree.
"""

import json
import os
import tempfile
import threading
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import xxhash
from jinja2 import TemplateSyntaxError

from turnmill.config import Config, EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.core.terminal import excerpt
from turnmill.episodes.chat import Message, for_template
from turnmill.episodes.tokens.escaping import BREAK, Escaper
from turnmill.episodes.tokens.template import ChatTemplate, Refused, Rendered, shared_start
from turnmill.storage.files import Files, is_remote

IGNORED = -100  # the label that takes a token out of the loss

PROBE: list[Message] = [
    {"role": "user", "content": "Café 12345, 漢字?\n"},
    {"role": "assistant", "content": "Yes."},
]
# Some templates write the date. A dataset's tokens must not depend on the day on which it is built.
_TEMPLATE_DATE = datetime(2026, 1, 1)
_loading = threading.Lock()

_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class Tokenized(NamedTuple):
    ids: list[int]
    start: int  # of the continuation
    omission: str | None = None  # what the chat template leaves out, if the episode needs it


class Encoder:
    """Tokenizes a prompt and its continuation together, as TRL's SFTTrainer does.

    `tokenizer` is one from `transformers`, and `chat_template` the text of a template in place of its own.
    `example` takes an episode as users see it. The other methods take text that `escaper` has escaped.
    """

    def __init__(
        self, tokenizer: Any, chat_template: str | None = None, today: datetime | None = None
    ) -> None:
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, chat_template, today)
        self.escaper = Escaper(tokenizer, self.template.control_tokens())

    def example(self, episode: Mapping[str, Any]) -> dict[str, list[int]]:
        """The `input_ids` of an episode in either format, and `labels` that train on its continuation.

        Raises `Refused` where the chat template cannot show the episode as it is.
        """
        escape = self.escaper.escape
        if "context" in episode:
            ids, start, omission = self.tokenize_text(
                escape(episode["context"]), escape(episode["continuation"])
            )
        else:
            ids, start, omission = self.tokenize_chat(*map(escape, chat_of(episode)))
        if omission:
            raise Refused(omission)
        return {"input_ids": ids, "labels": [IGNORED] * start + ids[start:]}

    def render_text(self, context: str | None, continuation: str) -> Rendered:
        prompt = "" if context is None else context + "\n"
        return Rendered(prompt, prompt + continuation + (self.tokenizer.eos_token or ""))

    def tokenize_text(self, context: str | None, continuation: str) -> Tokenized:
        return self.tokenize(self.render_text(context, continuation), special=True)

    def tokenize_chat(self, messages: list[Message], tools: Any) -> Tokenized:
        rendered = self.template.render(messages, tools)
        omission = self.template.omission(messages, tools, rendered)
        return self.tokenize(rendered, special=False)._replace(omission=omission)

    def ids(self, texts: list[str], special: bool) -> list[list[int]]:
        """The tokens of each text. With `special`, the tokenizer adds its own around them."""
        unbroken = ["" if BREAK in text else text for text in texts]
        encoded = self.tokenizer(
            unbroken, add_special_tokens=special, return_attention_mask=False, verbose=False
        )
        return [
            self.escaper.ids(text, special) if BREAK in text else ids
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def checksum(self, settings: EpisodeSettings) -> str:
        """A hash of what decides the tokens, wherever the tokenizer was loaded from."""
        template = self.template.source if settings.format == "chat" else None
        probe = self.tokenize_text(*(message["content"] for message in PROBE)).ids
        parts = [self.tokenizer.get_vocab(), template, probe]
        return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def tokenize(self, rendered: Rendered, special: bool) -> Tokenized:
        prompt, ids = self.ids([*rendered], special)
        # A token may span the join, so the continuation starts where the two differ. A first token has no
        # loss: nothing comes before it to predict it, and in a row another sequence would.
        return Tokenized(ids, max(shared_start(prompt, ids), 1))


def chat_of(episode: Mapping[str, Any]) -> tuple[list[Message], Any]:
    """The messages and the tools of an episode in chat format, as a template takes them."""
    messages = [*map(for_template, (*episode["prompt"], *episode["completion"]))]
    return messages, episode["tools"] and json.loads(episode["tools"])


def load_encoder(settings: EpisodeSettings) -> Encoder:
    """The settings' tokenizer and template, which a process loads once."""
    return _loaded(settings)[0]


def with_tokenizer_pinned(settings: EpisodeSettings) -> EpisodeSettings:
    """The settings with the template's text and the tokenizer's checksum, for workers and later commits."""
    if not settings.tokenizer:
        return settings
    if settings.template_file:
        settings = settings.model_copy(update={"chat_template": read_template(settings.template_file)})
    return settings.model_copy(update={"tokenizer_checksum": _loaded(settings)[1]})


def with_tokenizer_checked(config: Config) -> Config:
    return config.model_copy(update={"episodes": with_tokenizer_pinned(config.episodes)})


def _loaded(settings: EpisodeSettings) -> tuple[Encoder, str]:
    template = read_template(settings.template_file) if settings.template_file else settings.chat_template
    with _loading:
        encoder, checksum = _checked(settings.tokenizer or "", settings.format, template)
    if settings.tokenizer_checksum not in (None, checksum):
        raise UsageError(
            f"The tokenizer {settings.tokenizer} has the checksum {checksum} here, but the job expects "
            f"{settings.tokenizer_checksum}. Save one version in a folder, and name that as the tokenizer."
        )
    return encoder, checksum


@cache
def _checked(name: str, format: Any, template: str | None) -> tuple[Encoder, str]:
    encoder = Encoder(load_tokenizer(name), template, _TEMPLATE_DATE)
    if format == "chat":
        _check_template(encoder.template, name, is_own=template is None)
    # The first call also sets the tokenizer up, which threads must not do at once.
    return encoder, encoder.checksum(EpisodeSettings(format=format))


def _check_template(template: ChatTemplate, name: str, is_own: bool) -> None:
    if not template.source:
        raise UsageError(
            f"The tokenizer {name} has no chat template, so tokens cannot be made in chat format. Name the "
            "tokenizer of an instruct model, or a Jinja file as episodes.chat_template."
        )
    try:
        template.apply(PROBE, None)
    except Refused as refusal:
        # A template that only refuses these messages may take the user's.
        if isinstance(error := refusal.__cause__, TemplateSyntaxError):
            which = f"The chat template of {name}" if is_own else "episodes.chat_template"
            raise UsageError(
                f"{which} is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error


def load_tokenizer(name: str) -> Any:
    # Otherwise the import warns that torch is missing, which tokenizing does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise UsageError(
            "episodes.tokenizer needs Turnmill's tokens extra. In the checkout, run: pip install '.[tokens]'"
        ) from error
    with tempfile.TemporaryDirectory(prefix="turnmill-") as copy:
        try:
            tokenizer = AutoTokenizer.from_pretrained(_local(name, copy), trust_remote_code=False)
        except Exception as error:  # the hub, the loaders and the Rust parser share no type of error
            raise UsageError(
                f"Cannot load the tokenizer {name}: {excerpt(str(error), 300)}. Set episodes.tokenizer to "
                "the name of a Hugging Face model, or to a folder that `save_pretrained` wrote."
            ) from error
    # A folder with a model's config and no vocabulary loads without complaint.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UsageError(f"The tokenizer {name} has no vocabulary. Save it there with `save_pretrained`.")
    return tokenizer


def read_template(path: str) -> str:
    try:
        # Line ends are read as Jinja reads them, so a copy saved on Windows is the same template.
        text = Files().read(path).decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"Cannot read episodes.chat_template, {path}: {error}. Name a Jinja file in UTF-8."
        ) from error
    if "{{" not in text or path.endswith(".json"):
        raise UsageError(
            f"episodes.chat_template, {path}, is not a Jinja file. Save the template alone in one."
        )
    return text


def _local(name: str, folder: str) -> str:
    if not is_remote(name):
        return name
    files = Files()
    for info in files.walk(name, recursive=False):
        if info.path.endswith(_TOKENIZER_FILES):
            files.write(os.path.join(folder, os.path.basename(info.path)), files.read(info.path))
    return folder
