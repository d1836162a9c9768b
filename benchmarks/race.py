"""Tokens a second through HTTP, beside llama-server and ik_llama.cpp, each at its best settings for each workload.

The peers' settings are first screened on other prompts. Those that lead go on to the race, where the best of them
counts. Every prompt goes to all the servers in a shuffled order, and none of them meets it twice.
"""

import argparse
import json
import random
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

import httpx
from clock import prompts_for
from contenders import N_CTX, serving
from processes import ECHODRAFT
from tables import print_table, spread

from echodraft.backends.machine import default_threads
from echodraft.chat.templates import ChatTemplate
from echodraft.models.tokenizers import open_tokenizer

WORKLOADS = ("code_edit", "rewrite", "chat")
SETTLE_S = 0.1  # for the last server's threads to stop spinning
_SUFFIX = "--spec-type suffix:n_max={},n_min=1,suffix_min_match_len={},suffix_max_depth=64"
_SIMPLE = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
GRIDS = {
    "ik_llama.cpp": [
        "",
        *(_SUFFIX.format(*pair) for pair in ((3, 2), (3, 4), (7, 3), (7, 6), (15, 5), (31, 8))),
        _SUFFIX.format(15, 3) + " --spec-autotune",
        *(
            f"--spec-type ngram-simple:n_max={m},ngram_size_n={n},ngram_size_m={m}"
            for n, m in ((3, 3), (4, 7), (6, 15))
        ),
    ],
    "llama-server": ["", *(_SIMPLE.format(*pair) for pair in ((3, 3), (4, 7), (6, 15)))],
}
DRAFT_MODEL_GRIDS = {
    "ik_llama.cpp": [
        f"-md DRAFT --spec-type draft:n_max={n},p_min={p}"
        for n, p in ((1, 0), (2, 0), (3, 0), (2, 0.4), (4, 0.4), (4, 0.7))
    ],
    "llama-server": [
        f"-md DRAFT --spec-type draft-simple --spec-draft-n-max {n} --spec-draft-p-min {p}"
        for n, p in ((1, 0), (3, 0), (3, 0.5))
    ],
}
OURS = {"echodraft": "", "echodraft plain": "--no-draft"}
OURS_WITH_DRAFT_MODEL = {"echodraft": "-md DRAFT", "echodraft lookup": "", "echodraft plain": "--no-draft"}
IK_FLAGS = ("-rtr", "-mqkv", "-thp")  # repacking gains it a fifth, and the others a few percent

Entrant = tuple[str, str]  # a program, and its flags


def command(args: argparse.Namespace, program: str, flags: str, slots: int = 1, n_ctx: int = N_CTX) -> list[object]:
    given = [args.draft_model if flag == "DRAFT" else flag for flag in flags.split()]
    common = ["-m", args.model, "-t", default_threads(), "-np", slots, *given]
    if program.startswith("echodraft"):
        return [*ECHODRAFT, "serve", *common, "-c", n_ctx]
    start = [args.ik, *IK_FLAGS] if program == "ik_llama.cpp" else [args.llama_server]
    return [*start, *common, "-c", n_ctx * slots, "--cache-ram", 0]


def complete(server: httpx.Client, prompt: list[int], limit: int) -> dict:
    """Time one streamed answer at the client."""
    request = {"prompt": prompt, "max_tokens": limit, "temperature": 0, "top_k": 1, "stream": True}
    arrivals, text, tokens, started = [], "", 0, time.perf_counter()
    with server.stream("POST", "/v1/completions", json=request | {"stream_options": {"include_usage": True}}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if piece := "".join(choice["text"] for choice in chunk.get("choices", [])):
                    arrivals.append(time.perf_counter())
                    text += piece
    # Servers differ on whether the end token counts, so the caller counts the text's tokens for those that end early.
    return {"read_s": arrivals[0] - started, "decode_s": arrivals[-1] - arrivals[0], "text": text, "tokens": tokens}


def race(
    args: argparse.Namespace, entrants: dict[str, list[Entrant]], prompts: dict[str, list], limit: int
) -> list[dict]:
    """Return, for each prompt, its workload and each entrant's result."""
    tokenizer, rows = open_tokenizer(args.model), []
    for workload, field in entrants.items():
        with ExitStack() as stack:
            servers = {entrant: stack.enter_context(serving(command(args, *entrant))) for entrant in field}
            for server in servers.values():
                complete(server, tokenizer.encode("One, two, three,"), 4)
            for prompt in prompts[workload]:
                results = {}
                for entrant in random.sample(field, len(field)):
                    time.sleep(SETTLE_S)
                    result = complete(servers[entrant], prompt, limit)
                    tokens = limit if result["tokens"] == limit else len(tokenizer.encode(result["text"]))
                    speed = (tokens - 1) / result["decode_s"] if result["decode_s"] else None
                    results["|".join(entrant)] = result | {"speed": speed, "read": len(prompt) / result["read_s"]}
                if all(result["speed"] for result in results.values()):  # an answer of one token has no speed
                    rows.append({"workload": workload, "prompt_tokens": len(prompt), "results": results})
    return rows


def ranked(rows: list[dict], program: str) -> list[str]:
    names = [name for name in rows[0]["results"] if name.startswith(f"{program}|")]
    return sorted(names, key=lambda name: -geometric_mean(row["results"][name]["speed"] for row in rows))


def of(rows: list[dict], workload: str) -> list[dict]:
    return [row for row in rows if row["workload"] == workload]


def print_results(title: str, rows: list[dict]) -> None:
    programs = dict.fromkeys(sorted(name.split("|")[0] for name in rows[0]["results"]))
    workloads, table, reads = dict.fromkeys(row["workload"] for row in rows), {}, []
    for workload in workloads:
        group = of(rows, workload)
        best = {program: ranked(group, program)[0] for program in programs}
        results = [{program: row["results"][name] for program, name in best.items()} for row in group]
        reads += results
        for label, cell in _column(results, "speed").items():
            table.setdefault(label, []).append(cell)
        same = sum(each["echodraft"]["text"] == each["echodraft plain"]["text"] for each in results)
        print(f"{workload}: {same} of our {len(group)} texts equal plain; {', '.join(best[peer] for peer in GRIDS)}")
    for label, cell in _column(reads, "read").items():
        table[label].append(cell)
    print_table(title, ["Tokens a second", *workloads, "Reading"], ([label, *cells] for label, cells in table.items()))


def _column(results: list[dict], key: str) -> dict[str, str]:
    column = {program: f"{median(each[program][key] for each in results):.1f}" for program in results[0]}
    rival = max(GRIDS, key=lambda peer: geometric_mean(each[peer][key] for each in results))
    others = {f"Over our {name.split()[1]}": name for name in results[0] if name.startswith("echodraft ")}
    return column | {
        label: spread(each["echodraft"][key] / each[name][key] for each in results)
        for label, name in (others | {"Over the best peer": rival}).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--draft-model", type=Path, help="race with this small model, in place of the peers' lookup")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--screening", type=Path, required=True, help="the screening's results; made if missing")
    parser.add_argument("--screening-prompts", type=int, default=3)
    parser.add_argument("--screening-tokens", type=int, default=96)
    parser.add_argument("--finalists", type=int, default=2, help="of ik_llama.cpp's settings; llama-server has one")
    parser.add_argument("--prompts", type=int, default=8, help="for each workload; 0 only screens")
    parser.add_argument("--longest-prompt", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    ours, grids = (OURS_WITH_DRAFT_MODEL, DRAFT_MODEL_GRIDS) if args.draft_model else (OURS, GRIDS)
    template = ChatTemplate(open_tokenizer(args.model))
    prompts = {
        name: [prompt for prompt in prompts_for(args.data, name, None, template) if len(prompt) <= args.longest_prompt]
        for name in args.workloads
    }
    if not args.screening.exists():
        everyone = [(program, flags) for program, grid in grids.items() for flags in grid]
        others = {name: each[-args.screening_prompts :] for name, each in prompts.items()}
        args.screening.write_text(
            json.dumps(race(args, dict.fromkeys(args.workloads, everyone), others, args.screening_tokens))
        )
    if not args.prompts:
        return
    screened, entrants = json.loads(args.screening.read_text()), {}
    for name in args.workloads:
        group = of(screened, name)
        leaders = ranked(group, "ik_llama.cpp")[: args.finalists] + ranked(group, "llama-server")[:1]
        entrants[name] = [*ours.items(), *(tuple(leader.split("|")) for leader in leaders)]
    fresh = {name: each[: -args.screening_prompts][: args.prompts] for name, each in prompts.items()}
    rows = race(args, entrants, fresh, args.tokens)
    args.results.write_text(json.dumps(rows))
    print_results(args.model.stem, rows)


if __name__ == "__main__":
    main()
