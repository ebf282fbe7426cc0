"""TRL's SFTTrainer, made to follow a dataset's plan."""

from typing import Any

import datasets
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from turnmill.core.errors import UsageError
from turnmill.training.trainer import FollowsPlan


class PlannedSFTTrainer(FollowsPlan, SFTTrainer):
    """`trl.SFTTrainer`, in either format. Episodes are tokenized batch by batch, and never truncated."""

    def __init__(self, model: Any, args: SFTConfig, **options: Any) -> None:
        if not isinstance(args, SFTConfig):
            raise UsageError("args must be a trl.SFTConfig.")
        if options.get("formatting_func"):
            raise UsageError("formatting_func would change the episodes. Leave it out.")
        if options.get("processing_class") is None:
            options["processing_class"] = _own_tokenizer(model, args)
        super().__init__(model, args, **options)
        self._check_length(args.max_length)

    def _prepare_dataset(self, dataset: Any, *positional: Any) -> Any:
        """Leave the episodes alone. TRL would copy them, and drop those that it truncates to nothing."""
        return dataset if dataset is self._sample else super()._prepare_dataset(dataset, *positional)

    def _stand_in(self) -> Any:
        # From an example's shape SFTTrainer learns whether generation should stop at the end of a turn.
        is_chat = self.data.settings.format == "chat"
        sides = {"prompt": "user", "completion": "assistant"}
        example = {side: [{"role": role, "content": ""}] if is_chat else "" for side, role in sides.items()}
        self._sample = datasets.Dataset.from_list([example])
        return self._sample

    def _check_length(self, max_length: int | None) -> None:
        settings = self.data.settings
        if max_length is None:
            return
        if not settings.max_tokens or settings.max_tokens > max_length:
            raise UsageError(
                f"max_length is {max_length}, and this dataset's episodes may be longer. Build it with "
                f"episodes.tokenizer and episodes.max_tokens: {max_length}, or set max_length=None."
            )
        if settings.tokenizer_checksum not in (None, self._encoder.checksum(settings)):
            raise UsageError(
                f"The dataset's tokens were counted with {settings.tokenizer}, and the trainer has another "
                "vocabulary or chat template. Build it with the trainer's tokenizer, or set max_length=None."
            )


def _own_tokenizer(model: Any, args: SFTConfig) -> Any:
    """For a model that takes images too, TRL would load a processor, which needs more packages."""
    is_name = isinstance(model, str)
    return AutoTokenizer.from_pretrained(
        model if is_name else model.config._name_or_path,
        revision=(args.model_init_kwargs or {}).get("revision") if is_name else None,
        trust_remote_code=args.trust_remote_code,
    )
