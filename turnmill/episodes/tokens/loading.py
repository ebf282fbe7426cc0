"""Loading the tokenizer and the chat template that the settings name."""

import os
import tempfile
from typing import Any

from turnmill.core.errors import UsageError
from turnmill.core.terminal import excerpt
from turnmill.storage.files import Files, is_remote

_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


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
