"""Decode speed on the clock: echodraft against its own plain decoding, llama-server and llama-cpp-python.

Each prompt's speeds are appended to a JSONL file, which `clock_report.py` turns into tables and a plot.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from contenders import N_CTX, SERVER_MODES, Bindings, Ours, llama_server, server_complete, serving
from peer_grid import add_peer_setting, chosen_settings
from turns import TURN_S, Lap, Served, in_process, race, take_turns

from echodraft.backends.machine import default_threads
from echodraft.chat.templates import ChatTemplate
from echodraft.measure.workloads import read_samples
from echodraft.models.finding import find_gguf

WORKLOADS = ("code_edit", "rewrite", "json_extract", "agent", "chat")
SPEC_BENCH = ("mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag")
LONGEST_PROMPT = 900  # tokens, except for agents
LONGEST_AGENT_PROMPT = 3000
FIRST_TURN_S = 0.8
# The model that wrote these traces was fine-tuned, so their prompts do not say what is wanted.
JSON_INSTRUCTION = (
    'Extract each material in the text as a JSON list of objects with the keys "name", "formula", "acronym", '
    '"description", "structure_or_phase" and "applications". Reply with JSON only.'
)


def prompts_for(data: Path, workload: str, count: int | None, template: ChatTemplate) -> list[list[int]]:
    if workload.startswith("spec/"):
        rows = [json.loads(line) for line in (data / "spec_bench.jsonl").read_text("utf-8").splitlines()]
        rows = [
            row for row in rows if (row["category"] if row["category"] in SPEC_BENCH else "mt_bench") == workload[5:]
        ]
        chats = [[{"role": "user", "content": row["turns"][0]}] for row in rows]
    else:
        chats = [sample.prompt for sample in read_samples([data / "traces" / f"{workload}.jsonl"])]
    if workload == "agent":  # in order, as an agent sends them, from the second turn of each task on
        turns = (template.encode(chat) for chat in chats if any(message["role"] == "assistant" for message in chat))
        return list(islice((turn for turn in turns if len(turn) <= LONGEST_AGENT_PROMPT), count))
    if workload == "json_extract":
        chats = [[{"role": "user", "content": f"{chat[-1]['content']}{JSON_INSTRUCTION}"}] for chat in chats]
    prompts = [prompt for prompt in map(template.encode, chats) if len(prompt) <= LONGEST_PROMPT]
    return random.Random(0).sample(prompts, count or len(prompts))


def _strays(tokens: list[int], answer: list[int]) -> bool:
    """Engines differ on whether the end token is part of an answer, so lengths are not compared."""
    return any(token != wanted for token, wanted in zip(tokens, answer, strict=False))


class Field:
    """All the contenders for one model."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        model, threads = find_gguf(args.model), default_threads()
        self.limit = args.tokens
        # Each has a drafter of its own, so none meets a prompt twice.
        self.reader, self.plain, self.drafted, self.other = (Ours(model, draft) for draft in (True, False, True, True))
        self.bindings = Bindings(model, threads) if args.baseline else None
        self.servers, self.lookup = {}, None
        if args.llama_server:
            settings = chosen_settings(args, self.reader.runtime)
            self.slot_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kv")
            common = ("-c", N_CTX, "-np", 1, "--slot-save-path", self.slot_file.parent)
            modes = {"llama-server": ("none",)} | {mode: (mode,) for mode in SERVER_MODES}
            if args.draft_model:
                modes["draft model"] = ("draft-simple", "-md", find_gguf(args.draft_model), "--spec-draft-n-max", 3)
            for name, mode in modes.items():
                command = llama_server(args.llama_server, model, settings, *mode, *common)
                self.servers[name] = stack.enter_context(serving(command))
            self.lookup = Bindings.with_lookup(model, threads, settings)

    def measure(self, prompt: list[int], workload: str, baseline: bool, sampled: bool) -> dict[str, object]:
        first_token = {"echodraft": self.reader.read(prompt)}

        def start(entrants: dict[str, Ours | Bindings], *how: object) -> dict[str, Iterator[list[int]]]:
            for entrant in entrants.values():
                entrant.take_prompt(self.reader, prompt)
            return {name: entrant.passes(prompt, self.limit, *how) for name, entrant in entrants.items()}

        entrants = {"plain": self.plain, "echodraft": self.drafted} | ({"Llama": self.bindings} if baseline else {})
        if self.servers and workload != "chat":
            first_token["llama-server"] = server_complete(self.servers["llama-server"], prompt, 1)["prompt_ms"] / 1000
            laps = self._among_peers(start(entrants | {"llama-cpp-python": self.lookup}), prompt, baseline)
        else:
            laps = race(start(entrants))
        answer = laps["plain"].tokens
        strayed = [name for name, lap in laps.items() if _strays(lap.tokens, answer)]
        if baseline:
            self.other.take_prompt(self.reader, prompt)
            laps |= race({"ceiling": self.other.passes_knowing(prompt, answer)})
        if sampled:
            laps |= race(start({"plain, sampled": self.plain, "echodraft, sampled": self.other}, 0.7))
        return {
            "tokens": len(answer),
            "same": laps["echodraft"].tokens == answer,
            "strayed": strayed,
            "speeds": {name: lap.speed for name, lap in laps.items()},
            "first_token_s": first_token,
        }

    def _among_peers(
        self, runners: dict[str, Iterator[list[int]]], prompt: list[int], baseline: bool
    ) -> dict[str, Lap]:
        self.reader.save_prompt(prompt, self.slot_file)
        laps, served = {name: Lap() for name in runners}, {}
        for name, server in self.servers.items():
            if name in SERVER_MODES or (name == "llama-server" and baseline):
                server.post("/slots/0?action=restore", json={"filename": self.slot_file.name}).raise_for_status()
            elif name == "draft model" and len(prompt) <= LONGEST_PROMPT:
                server_complete(server, prompt, 2)  # both of its models must read the prompt
            else:
                continue
            # Its clock starts at its first token, which must come before the first pause.
            served[name] = Served(server.pid, partial(server_complete, server, prompt, self.limit), FIRST_TURN_S)
        take_turns([*(in_process(runners[name], laps[name]) for name in laps), *map(Served.turns, served.values())])
        for name, each in served.items():
            if each.result["prompt_ms"] > 1000 * FIRST_TURN_S:
                print(f"Left {name} out of one prompt: it was paused before its first token.", file=sys.stderr)
                continue
            seconds = each.result["predicted_ms"] / 1000 - each.paused
            if seconds < (outside := each.seconds - each.result["prompt_ms"] / 1000) - TURN_S / 2:
                seconds = outside  # a pause fell just after its clock had stopped
            laps[name] = Lap(each.result["tokens"], seconds)
        return laps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl and spec_bench.jsonl")
    parser.add_argument("results", type=Path, help="the JSONL file to append to")
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--name", help="the model's name in the tables")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help='or "spec" for the Spec-Bench categories')
    parser.add_argument("--prompts", type=int, default=4, help="for each workload")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--llama-server", type=Path, help="race the peers too, with this program")
    parser.add_argument("--draft-model", help="a small model for llama-server to draft with")
    parser.add_argument("--baseline", action="store_true", help="add plain peers and the ceiling on edits and chat")
    parser.add_argument("--sampled", type=int, default=0, help="prompts of each workload to repeat at temperature 0.7")
    add_peer_setting(parser)
    args = parser.parse_args()
    workloads = [f"spec/{name}" for name in SPEC_BENCH] if args.workloads == ["spec"] else args.workloads
    with ExitStack() as stack, args.results.open("a") as results:
        contenders = Field(args, stack)
        template = ChatTemplate(contenders.plain.runtime.tokenizer)
        for workload in workloads:
            for index, prompt in enumerate(prompts_for(args.data, workload, args.prompts, template)):
                baseline = args.baseline and workload in ("code_edit", "chat")
                row = {"model": args.name or args.model, "workload": workload, "prompt_tokens": len(prompt)}
                print(
                    json.dumps(row | contenders.measure(prompt, workload, baseline, index < args.sampled)),
                    file=results,
                    flush=True,
                )


if __name__ == "__main__":
    main()
