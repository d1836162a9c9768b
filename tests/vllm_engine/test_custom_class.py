"""vLLM 0.32 end to end on the processor. Run by `make test-vllm`."""

import json
import os
import re
import subprocess
import sys

from helpers import ROOT, SMALL_MODEL

ROWS = (ROOT / "src/echodraft/tools/inputs/built_in.jsonl").read_text("utf-8").splitlines()
CHATS = [json.loads(row)["messages"] for row in ROWS[::2]]
ENGINE = """
import json, sys, vllm
llm = vllm.LLM(
    sys.argv[1], dtype="float32", max_model_len=1024, enforce_eager=True, disable_log_stats=False,
    kv_cache_memory_bytes=1 << 29, gpu_memory_utilization=0.2, **json.loads(sys.argv[2]),
)
outputs = llm.chat(json.loads(sys.argv[3]), vllm.SamplingParams(temperature=0, max_tokens=64))
counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
accepted = counts.get("vllm:spec_decode_num_accepted_tokens", 0)
print("RESULT", json.dumps([[list(output.outputs[0].token_ids) for output in outputs], accepted]))
"""
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def generate(**options):
    command = [sys.executable, "-c", ENGINE, SMALL_MODEL, json.dumps(options), json.dumps(CHATS)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOCAL)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return json.loads(done.stdout.split("RESULT")[1].splitlines()[0])


def test_same_tokens_as_plain_and_more_accepted_than_ngram():
    documented = json.loads(re.findall(r"--speculative-config '(.*?)'", (ROOT / "docs/vllm.md").read_text("utf-8"))[0])
    plain, _ = generate()
    tokens, accepted = generate(speculative_config=documented, additional_config={"echodraft": {"row_cost": 0.02}})
    ngram = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    _, by_ngram = generate(speculative_config=ngram | {"num_speculative_tokens": documented["num_speculative_tokens"]})
    total = sum(map(len, plain))
    print(f"Tokens a pass: echodraft {total / (total - accepted):.2f}, ngram {total / (total - by_ngram):.2f}")
    assert tokens == plain
    assert accepted > by_ngram
