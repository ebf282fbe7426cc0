"""The limits on input, and the sizes that work is cut into."""

MB = 1 << 20

# In Python a value takes up to 100 bytes beside its text, and two workers must fit in 2 GB.
MAX_RECORD_BYTES = 32 * MB
MAX_VALUES = 2_000_000
MAX_COLUMNS = 10_000
# A workbook is read into memory, with every empty cell up to its last filled one.
MAX_WORKBOOK_BYTES = 256 * MB
MAX_SHEET_CELLS = 20_000_000
# Well inside Python's recursion limit, so that the outcome does not depend on the runner's stack.
MAX_NESTING = 500
MAX_UTTERANCES = 20_000
# A group chat or a channel is cut into conversations of at most this many messages.
MAX_CHAT_MESSAGES = 200
# Conversation logs compress about tenfold. Small files may do anything.
MAX_EXPANSION = 800
EXPANSION_ALLOWANCE = 128 * MB
# A file with this many rejects, and more rejects than not, is not worth reading to its end.
MAX_HOPELESS_REJECTS = 100_000
REJECT_CHARACTERS = 2_000

HEAD_BYTES = MB // 4
# One irregular record sends its whole batch down the slower path, so batches are smaller than blocks.
BATCH_BYTES = 2 * MB
BLOCK_BYTES = 16 * MB
