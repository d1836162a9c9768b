"""The flags and variables of llama-server that match none of our settings.

With the classes in `config`, this covers every one in the pinned llama.cpp, and some that it once had. A line has a
flag's spellings, a `=` for each value that it takes, and its variable without LLAMA_ARG_. After a slash come the
spellings that turn a switch off. Turning off what we lack is always accepted.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

# These tune something that we choose ourselves. None can change an answer, or who gets in.
IGNORED = {
    "Threads follow the free cores": """
        -C --cpu-mask = | -Cr --cpu-range = | --cpu-strict = | --prio = | --poll = | --numa = NUMA
        -Cb --cpu-mask-batch = | -Crb --cpu-range-batch = | --cpu-strict-batch = | --prio-batch = | --poll-batch =
        --threads-http = THREADS_HTTP
    """,
    "Passes are sized from measured costs": """
        -b --batch-size = BATCH | -bs --backend-sampling BACKEND_SAMPLING
        -cb --cont-batching / -nocb --no-cont-batching CONT_BATCHING | --warmup / --no-warmup
    """,
    "The engine lays out its own memory": """
        -kvu --kv-unified / -no-kvu --no-kv-unified KV_UNIFIED | --swa-full SWA_FULL | --no-host NO_HOST
        --repack / -nr --no-repack REPACK | -lm --load-mode = LOAD_MODE | -lzm --lazy-mode = LAZY_MODE
        --mlock MLOCK | --mmap / --no-mmap MMAP | -dt --defrag-thold = DEFRAG_THOLD | --check-tensors
        --moe-cache-mib = MOE_CACHE_MIB | --moe-cache-cpu-share = MOE_CACHE_CPU_SHARE | --sleep-idle-seconds =
    """,
    "The prompt cache needs no tuning": """
        -ctxcp --ctx-checkpoints --swa-checkpoints = CTX_CHECKPOINTS | --cache-reuse = CACHE_REUSE
        -cms --checkpoint-min-step = CHECKPOINT_MIN_SPACING_NT | -sps --slot-prompt-similarity =
        --cache-idle-slots / --no-cache-idle-slots CACHE_IDLE_SLOTS
    """,
    "Each pass takes the drafts that pay": """
        --spec-default | --spec-draft-n-min = SPEC_DRAFT_N_MIN
        --draft-n --draft-max = DRAFT_MAX | --draft-min --draft-n-min = DRAFT_MIN
        --spec-draft-p-split --draft-p-split = SPEC_DRAFT_P_SPLIT | --spec-draft-p-min --draft-p-min = SPEC_DRAFT_P_MIN
        --spec-draft-sampling = SPEC_DRAFT_SAMPLING | --spec-draft-n-ubatch = SPEC_DRAFT_N_UBATCH
        --spec-draft-backend-sampling / --no-spec-draft-backend-sampling SPEC_DRAFT_BACKEND_SAMPLING
        --spec-ngram-mod-n-min = | --spec-ngram-mod-n-max = | --spec-ngram-mod-n-match =
        --spec-ngram-size-n = | --spec-ngram-size-m = | --spec-ngram-min-hits =
        --spec-ngram-simple-size-n = | --spec-ngram-simple-size-m = | --spec-ngram-simple-min-hits =
        --spec-ngram-map-k-size-n = | --spec-ngram-map-k-size-m = | --spec-ngram-map-k-min-hits =
        --spec-ngram-map-k4v-size-n = | --spec-ngram-map-k4v-size-m = | --spec-ngram-map-k4v-min-hits =
    """,
    "A draft model runs whole, with the model's threads, devices and cache types": """
        -td --threads-draft --spec-draft-threads = | -tbd --threads-batch-draft --spec-draft-threads-batch =
        -Cd --cpu-mask-draft --spec-draft-cpu-mask = | -Crd --cpu-range-draft --spec-draft-cpu-range =
        -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch = | --cpu-strict-draft --spec-draft-cpu-strict =
        --cpu-strict-batch-draft --spec-draft-cpu-strict-batch = | --prio-draft --spec-draft-prio =
        --prio-batch-draft --spec-draft-prio-batch = | --poll-draft --spec-draft-poll =
        --poll-batch-draft --spec-draft-poll-batch = | -cd --ctx-size-draft = CTX_SIZE_DRAFT
        -ctkd --cache-type-k-draft --spec-draft-type-k = SPEC_DRAFT_CACHE_TYPE_K
        -ctvd --cache-type-v-draft --spec-draft-type-v = SPEC_DRAFT_CACHE_TYPE_V
        -otd --override-tensor-draft --spec-draft-override-tensor = | -devd --device-draft --spec-draft-device =
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe SPEC_DRAFT_CPU_MOE
        -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe = SPEC_DRAFT_N_CPU_MOE
    """,
    "/metrics is always on, and the log and the timeouts are fixed": """
        --metrics ENDPOINT_METRICS
        -to --timeout = TIMEOUT | --sse-ping-interval = SSE_PING_INTERVAL | --perf / --no-perf PERF
        -lv --verbosity --log-verbosity = LOG_VERBOSITY | --log-colors =? LOG_COLORS
        --log-prefix / --no-log-prefix LOG_PREFIX | --log-timestamps / --no-log-timestamps LOG_TIMESTAMPS
    """,
    "These only tune what is refused below": """
        --keep = | --mmproj-offload / --no-mmproj-offload MMPROJ_OFFLOAD | -mmdev --mmproj-device =
        --image-min-tokens = IMAGE_MIN_TOKENS | --image-max-tokens = IMAGE_MAX_TOKENS | --video-fps = VIDEO_FPS
        --mtmd-batch-max-tokens = MTMD_BATCH_MAX_TOKENS | --video-timestamp-interval = VIDEO_TIMESTAMP_INTERVAL
        --video-ffmpeg-dir = VIDEO_FFMPEG_DIR
        --models-max = MODELS_MAX | --models-memory-margin = MODELS_MEMORY_MARGIN
        --models-autoload / --no-models-autoload MODELS_AUTOLOAD
    """,
}

REFUSED = {
    "It takes and gives only text": """
        -mm --mmproj = MMPROJ | -mmu --mmproj-url = MMPROJ_URL
        --mmproj-auto / --no-mmproj --no-mmproj-auto MMPROJ_AUTO
        --media-path = | --media-allow-private-urls MEDIA_ALLOW_PRIVATE_URLS | --tts-lang = | --tts-voice =
        --vision-gemma-4b-default | --vision-gemma-12b-default
    """,
    "It serves one model. For several, use llama-swap": "--models-dir = MODELS_DIR | --models-preset = MODELS_PRESET",
    "A prompt that does not fit is refused, and only /infill is cut to fit. Raise -c": """
        --context-shift / --no-context-shift CONTEXT_SHIFT
    """,
    "It runs no tools and no proxy, and opens no tunnel": """
        --tools = TOOLS | --tools-runtime = TOOLS_RUNTIME | --allow-unauthenticated-tools ALLOW_UNAUTHENTICATED_TOOLS
        --mcp-servers-config = MCP_SERVERS_CONFIG | --mcp-servers-json = MCP_SERVERS_JSON
        -ag --agent / -no-ag --no-agent AGENT | --connect CONNECT | --connect-code = CONNECT_CODE
        --ui-mcp-proxy --webui-mcp-proxy / --no-ui-mcp-proxy --no-webui-mcp-proxy UI_MCP_PROXY
        --ui-mcp-proxy-allow-private-urls UI_MCP_PROXY_ALLOW_PRIVATE_URLS
    """,
    "It has a page of its own": """
        --path = STATIC_PATH | --ui-config --webui-config = UI_CONFIG
        --ui-config-file --webui-config-file = UI_CONFIG_FILE
    """,
    "Download the model, and give its file, or any of its parts, to -m": """
        -mu --model-url = MODEL_URL | -dr --docker-repo = DOCKER_REPO | --ple --shard = SHARD
    """,
    "Use --cache-dir, which saves prompts with no calls": "--slot-save-path = SLOT_SAVE_PATH",
    "Use `echodraft models`": "-cl --cache-list",
    "It lacks this": """
        --control-vector = | --control-vector-scaled = | --control-vector-layer-range = = | --lora-init-without-apply
        --rpc = RPC | --list-devices | --reuse-port REUSE_PORT | --props ENDPOINT_PROPS | -sp --special | --spm-infill
        --log-jsonl / --no-log-jsonl LOG_JSONL | --log-prompts-dir =
        --spec-synth-len = SPEC_SYNTH_LEN | --spec-synth-rates = SPEC_SYNTH_RATES | --completion-bash
    """,
}

# These are accepted, and turning them off is refused.
ALWAYS_ON = {"It always uses a Jinja template. Give another with --chat-template-file": "--jinja / --no-jinja JINJA"}

_CODER = "-hf ggml-org/Qwen2.5-Coder-{}-Q8_0-GGUF --port 8012"
_DRAFTED = " -md ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF"
_GPT_OSS = "-hf ggml-org/gpt-oss-{}-GGUF:mxfp4 --port 8013 -np 2 --temp 1 --top-p 1 --top-k 0 --min-p 0.01"
# These stand for other flags.
PRESETS = {
    **{f"--fim-qwen-{size.lower()}-default": _CODER.format(size) for size in ("1.5B", "3B", "7B")},
    **{f"--fim-qwen-{size.lower()}-spec": _CODER.format(size) + _DRAFTED for size in ("7B", "14B")},
    "--fim-qwen-30b-default": "-hf ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF --port 8012",
    **{f"--gpt-oss-{size}-default": _GPT_OSS.format(size) for size in ("20b", "120b")},
    "--embd-gemma-default": "-hf ggml-org/embeddinggemma-300M-qat-q4_0-GGUF:Q4_0 --port 8011 --embedding",
    "--usage": "--help",
}


class LlamaFlag(NamedTuple):
    on: list[str]
    off: list[str]
    values: list[str]  # for each, what follows its `=`: `?` if it may be left out
    variable: str
    reason: str
    refused: Literal["on", "off"] | None  # the side of it that is refused


def llama_flags() -> Iterator[LlamaFlag]:
    tables: list[tuple[dict[str, str], Literal["on", "off"] | None]]
    tables = [(IGNORED, None), (REFUSED, "on"), (ALWAYS_ON, "off")]
    for table, refused in tables:
        for reason, text in table.items():
            for entry in filter(str.strip, text.replace("\n", "|").split("|")):
                yield _parse_entry(entry, reason, refused)


def _parse_entry(entry: str, reason: str, refused: Literal["on", "off"] | None) -> LlamaFlag:
    before_slash, _, after_slash = entry.partition("/")
    on = [word for word in before_slash.split() if word.startswith("-")]
    off = [word for word in after_slash.split() if word.startswith("-")]
    values = [word[1:] for word in entry.split() if word.startswith("=")]
    variable = next((f"LLAMA_ARG_{word}" for word in entry.split() if word[0].isupper()), "")
    return LlamaFlag(on, off, values, variable, reason, refused)
