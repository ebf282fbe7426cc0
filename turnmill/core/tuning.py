"""Sizes and times that decide how work is cut up.

Episodes, ids and exact counts never depend on them. Packed rows and the report's sample follow the blocks.
Read one as `tuning.NAME` where it is used. Tests shrink them with the `tune` fixture, so that small inputs
take the paths of large ones.
"""

# A partition's keys fit a processor's cache while there are few, and a worker's memory beyond that.
PARTITION_KEYS = 200_000
# The bytes of the logs whose rows or calls are linked in one partition.
GATHER_PARTITION_BYTES = 32 << 20
# A sender in a shuffle makes about this many pieces at most. It is a prime, so that destinations which are
# numbered in strides spread over the relays too.
FAN_OUT = 67
# No block is meant to be this large, so its rows may all have one id.
LARGE_GROUP_BYTES = 96 << 20
# Fewer and larger blocks are quicker, and pack better. A smaller input has smaller parts, down to the second
# size, so that it still has about this many and many cores have work. The cores themselves play no part.
PART_BYTES = 16 << 20
LEAST_PART_BYTES = 4 << 20
PARTS = 24
# With a tokenizer, a worker needs about thirty times its part in memory, and larger parts are no quicker. So
# they grow only to keep the catalog short, once the whole dataset has this many.
TOKENIZED_PARTS = 1024
# A job of this much input gains from forked workers, and one of the second size from new interpreters.
POOLED_BYTES = 6 << 20
SPAWNED_BYTES = 24 << 20
# What a worker needs for a part of the full size, beyond its modules and its tokenizer.
WORKER_BYTES = 400 << 20
# A shard's checksum is the sum of its pages' digests, so this size is part of the format.
SHARD_PAGE_BYTES = 256 << 10
SCANNED_BYTES = 32 << 20
# Arrow reads JSON Lines in batches of the first size. One that it refuses is tried again in pieces of the
# second, so that an irregular record sends few others down the slower path.
JSON_LINES_BYTES = 4 << 20
RETRIED_JSON_BYTES = 512 << 10
# Looking at this much of touched local files again costs less than a commit that records their new times.
RESCANNED_BYTES = 4 << 20
# A watch keeps this much of the committed fingerprints in memory: those of about ten million turns.
REMEMBERED_TABLE_BYTES = 256 << 20
SHARDS_IN_CATALOG = 100
# A bucket lists this many objects for one request.
LISTED_AT_ONCE = 1000
# The first pause before a request to a bucket is sent again. Each further one is twice as long.
BUCKET_RETRY_SECONDS = 0.2
# Files up to this size are not read again for the second pass.
REMEMBERED_ROW_BYTES = 64 << 20
# Lines become Python objects to be hashed. This many bytes of them stay in the processor's cache.
HASHED_BYTES_AT_ONCE = 1 << 20
# Windows overlap, so summing all of a block's at once could take memory that grows with their square.
SUMMED_TERMS_AT_ONCE = 1 << 16
# A hash is frequent in an array of which it takes up more than one part in this many.
FREQUENT_ONE_IN = 1024
# `verify` compares the fingerprints of about this many turns at a time, in some 100 MB.
VERIFIED_TURNS_AT_ONCE = 1_000_000
# A block gets a Parquet file for each so many bytes of its text, while its dataset would have no more files
# than the second number.
EPISODE_FILE_BYTES = 1280 << 10
EPISODE_FILES = 512
# So at most this many small files lie between two large ones.
SMALL_FILES = 16
# Where a plan has no formula for its coverage, counting it visits every episode on one worker.
EXACTLY_CHARTED_EPISODES = 200_000
# A table costs about as much as a thousand of its rows, so steps that follow each other are read together.
READ_ROWS_AT_ONCE = 16_384
# A batch pays for each file that it touches, so one file joins many blocks: up to this many bytes of
# episodes, which keeps its text within Arrow's 32-bit offsets, or a share of that as stored.
CACHE_FILE_BYTES = 1 << 30
# Other datasets' files are removed, least recently opened first, once they take more than this.
OTHER_CACHES_BYTES = 20 << 30
# The report reads the text of this much of the stored blocks, and looks closely at this much of that text.
SAMPLED_BLOCK_BYTES = 12 << 20
SAMPLED_TEXT_BYTES = 2 << 20
# The bytes of the episodes that are tokenized together, each counted with its context.
ENCODED_BYTES_AT_ONCE = 8 << 20
# `transformers` tokenizes this much text in the time that it takes to set `fastokens` up.
CHARACTERS_BEFORE_FASTOKENS = 1 << 20
# A block keeps this much of the pieces that it has rendered and tokenized, for its later episodes.
PIECE_BYTES_KEPT = 32 << 20
MANIFEST_LINES_A_FILE = 1 << 21
# With packing, each task that writes manifests reads every block, so they must not grow in number too.
MANIFEST_TASKS = 16
LANDING_SECONDS = 60
# Cloud Storage allows one write a second to an object.
HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 45.0
# Between looks at a Dataflow job, after the first few.
DATAFLOW_POLL_SECONDS = 10.0
