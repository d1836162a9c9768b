"""How each data set of `prepare_data.py` is cut from the files of its source.

A trace has one {"id", "messages", "output"} a line. The outputs are those of models, as the sources recorded them.
"""

import ast
import gzip
import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Reader = Callable[[str], bytes]  # from a path in a repository to that file's content
Row = dict[str, Any]

# The prompts of the CanItEdit harness and of the MTRAG paper (arXiv 2501.03468, appendix D.2).
EDIT_SYSTEM = (
    "You are PythonEditGPT. You will be provided the original code snippet and an instruction that specifies the "
    "changes you need to make. You will produce the changed code, based on the original code and the instruction "
    "given. Only produce the code, do not include any additional prose."
)
RAG_SYSTEM = (
    "Given one or more documents and a user query, generate a response to the query using less than 150 words that is "
    'grounded in the provided documents. If no answer can be found in the documents, say, "I do not have specific '
    'information"'
)
# For each project, the first trajectory in path order with at most 30 turns, no empty turn, a last prompt of at most
# 60,000 bytes and no personal details. This favours short trajectories.
AGENT_INSTANCES = (
    "django__django-10097",
    "sympy__sympy-13372",
    "scikit-learn__scikit-learn-10844",
    "matplotlib__matplotlib-23314",
    "sphinx-doc__sphinx-7889",
    "pytest-dev__pytest-10081",
    "astropy__astropy-13977",
    "pydata__xarray-4094",
)
LAST_AIRLINE_TASK = 32
# Rows and trajectories that match this are left out: an e-mail address outside example.*, or a phone number.
PERSONAL = re.compile(r"\w@(?!example\.(?:com|org|net))[\w-]+\.[A-Za-z]{2}|\b\d{3}\)?[-. ]\d{3}[-. ]\d{4}\b")


def records(content: bytes) -> list[Row]:
    return [json.loads(line) for line in content.splitlines() if line.strip()]


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def row(name: str, messages: list[Row], output: str) -> Row:
    return {"id": name, "messages": messages, "output": output}


def is_personal(texts: Iterable[str]) -> bool:
    return any(PERSONAL.search(text) for text in texts)


def turns(name: str, messages: list[Row]) -> list[Row]:
    """One row for each assistant turn of a conversation."""
    places = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
    return [row(f"{name}/{turn:02}", messages[:at], messages[at]["content"]) for turn, at in enumerate(places)]


def trace(rows: Callable[..., Iterator[Row]]) -> Callable[..., bytes]:
    """Make a function that yields rows return them as JSON Lines."""
    return lambda *readers: "".join(json.dumps(each) + "\n" for each in rows(*readers)).encode()


def spec_bench(read: Reader) -> bytes:
    return read("data/spec_bench/question.jsonl")


def wikitext(split: str, read: Reader) -> bytes:
    """A split of wikitext-2-raw-v1, with its original line ends."""
    return read(f"data/wiki.{split}.raw").replace(b"\r\n", b"\n")


@trace
def code_edit(read: Reader) -> Iterator[Row]:
    """The first sample of every problem: the lazy instruction for odd ids, the descriptive one for even ids."""
    packed = read("backups/qwen2.5-coder-14b-instruct-baseline-canitedit-20260410T235730Z-slot0-618892621.tar.gz")
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        members = [member for member in archive if member.name.endswith(("_lazy.json.gz", "_descriptive.json.gz"))]
        problems = [json.loads(gzip.decompress(archive.extractfile(member).read())) for member in members]
    for problem in sorted(problems, key=lambda problem: problem["id"]):
        kind = "lazy" if problem["id"] % 2 else "descriptive"
        if problem["instr_kind"] == f"instruction_{kind}":
            instruction = problem[problem["instr_kind"]]
            prompt = (
                f"## Code Before\n```py\n{problem['before']}\n```\n\n## Instruction\n{instruction}\n\n## Code After"
            )
            messages = [message("system", EDIT_SYSTEM), message("user", prompt)]
            yield row(f"{problem['full_name']}/{kind}", messages, problem["completions"][0])


@trace
def rewrite(read: Reader) -> Iterator[Row]:
    """One revision of each paragraph: more would flatter a cache that spans requests."""
    pairs = records(read("parareval_second_annotation.jsonl"))
    revised = {}
    for pair in reversed(pairs):  # so that the first pair of a paragraph is the one that stays
        for side in "AB":
            if pair[f"model_{side}"] == "gpt-4o":
                revised[pair["id_paragraph"]] = (pair, pair[f"model_{side}_paragraph"])
    for name in dict.fromkeys(pair["id_paragraph"] for pair in pairs):
        if name in revised:
            pair, output = revised[name]
            prompt = f"{pair['instruction']}\n\n{pair['original_paragraph']}"
            yield row(f"{name}@gpt-4o", [message("user", prompt)], output)


@trace
def chat(read: Reader) -> Iterator[Row]:
    """First turns of MT-Bench, less its extraction category, and of Vicuna-bench."""
    for bench in ("mt_bench", "vicuna_bench"):
        folder = f"fastchat/llm_judge/data/{bench}"
        answers = {answer["question_id"]: answer for answer in records(read(f"{folder}/model_answer/gpt-4o.jsonl"))}
        for question in records(read(f"{folder}/question.jsonl")):
            number, category = question["question_id"], question["category"]
            if category != "extraction":
                output = answers[number]["choices"][0]["turns"][0]
                yield row(f"{bench}-{category}-{number}", [message("user", question["turns"][0])], output)


@trace
def agent(read: Reader) -> Iterator[Row]:
    """Every assistant turn of eight trajectories, without the hidden reasoning."""
    for name in AGENT_INSTANCES:
        run = json.loads(read(f"swebench_results/20251118_gemini-3-pro-74pct/trajs/{name}/{name}.traj.json"))
        yield from turns(name, [message(each["role"], each["content"]) for each in run["messages"]])


@trace
def json_extract(read: Reader) -> Iterator[Row]:
    """Distinct abstracts whose output is a JSON list with something in it. The prompts hold no schema."""
    seen = set()
    for fold in range(5):
        samples = records(read(f"general_and_mofs/data/predictions_general_llama2/run_{fold}.jsonl"))
        for number, sample in enumerate(samples):
            prompt, output = sample["prompt"], sample["llm_completion"]
            if prompt in seen:
                continue
            seen.add(prompt)
            try:
                materials, _ = json.JSONDecoder().raw_decode(output.lstrip())
            except ValueError:
                continue
            if materials:
                yield row(f"fold{fold}-{number:02}", [message("user", prompt)], output)


def create_tables(database: Row) -> Iterator[str]:
    tables, columns = database["table_names_original"], database["column_names_original"]
    for number, table in enumerate(tables):
        own = {index: name for index, (owner, name) in enumerate(columns) if owner == number}
        lines = [f"{name} {database['column_types'][index]}" for index, name in own.items()]
        lines += [f"PRIMARY KEY ({own[index]})" for index in database["primary_keys"] if index in own]
        lines += [
            f"FOREIGN KEY ({own[index]}) REFERENCES {tables[columns[other][0]]}({columns[other][1]})"
            for index, other in database["foreign_keys"]
            if index in own
        ]
        yield f"CREATE TABLE {table} (\n" + ",\n".join(lines) + "\n)"


@trace
def sql(read_dail: Reader, read_spider: Reader) -> Iterator[Row]:
    """Every sixth development question, in DAIL-SQL's template but without the real run's few-shot examples."""
    outputs = read_dail("results/DAIL-SQL+GPT-4.txt").decode().splitlines()
    questions = json.loads(read_spider("evaluation_examples/examples/dev.json"))
    databases = {each["db_id"]: each for each in json.loads(read_spider("evaluation_examples/examples/tables.json"))}
    for number in range(0, len(questions), 6):
        name, question = questions[number]["db_id"], questions[number]["question"]
        schema = "\n\n".join(create_tables(databases[name]))
        prompt = f"/* Given the following database schema: */\n{schema}\n\n/* Answer the following: {question} */"
        yield row(f"{name}-{number:04}", [message("user", prompt)], outputs[number])


@trace
def rag(read: Reader) -> Iterator[Row]:
    """All domains but FiQA. Earlier assistant turns are the reference answers, not the model's."""
    data = json.loads(read("mtrag-human/evaluations/reference_subset_with_human_evaluations.json"))
    documents = {document["document_id"]: document for document in data["documents"]}
    outputs = {each["task_id"]: each["model_response"] for each in data["evaluations"] if each["model_id"] == "gpt-4o"}
    for task in sorted(data["tasks"], key=lambda task: (task["task_id"].split("<::>")[0], int(task["Turn"]))):
        domain, output = task["Collection"].split("-")[2], outputs[task["task_id"]]
        passages = [documents[context["document_id"]]["text"] for context in task["contexts"]]
        system = RAG_SYSTEM + "".join(f"\n\nPASSAGE {number}\n{text}" for number, text in enumerate(passages, 1))
        messages = [message("system", system)]
        messages += [
            message("user" if each["speaker"] == "user" else "assistant", each["text"]) for each in task["input"]
        ]
        if domain != "fiqa" and not is_personal([output, *(each["content"] for each in messages)]):
            yield row(f"{domain}-{task['task_id'][:8]}/{int(task['Turn']):02}", messages, output)


def tool_schemas(read: Reader) -> Iterator[Row]:
    """The literal that each tool's `get_info` returns. The code is parsed, never run."""
    folder = "tau_bench/envs/airline/tools"
    for module in re.findall(r"^from \.(\w+) import", read(f"{folder}/__init__.py").decode(), re.MULTILINE):
        for node in ast.walk(ast.parse(read(f"{folder}/{module}.py"))):
            if isinstance(node, ast.FunctionDef) and node.name == "get_info":
                yield ast.literal_eval(node.body[-1].value)


def with_calls_as_text(turn: Row) -> Row:
    parts = [turn["content"]] if turn["content"] else []
    for call in turn.get("tool_calls") or ():
        parts.append(f'{{"name":"{call["function"]["name"]}","arguments":{call["function"]["arguments"]}}}')
    return message(turn["role"], "\n".join(parts))


@trace
def tool_calls(read: Reader) -> Iterator[Row]:
    """The turns that call a tool, in trial 0 of the first tasks, with the schemas added to the system message."""
    tools = "\n".join(json.dumps(schema) for schema in tool_schemas(read))
    for run in json.loads(read("historical_trajectories/gpt-4o-airline.json")):
        if run["trial"] or run["task_id"] > LAST_AIRLINE_TASK:
            continue
        messages = [with_calls_as_text(turn) for turn in run["traj"]]
        messages[0]["content"] += f"\n\n# Tools\n\n{tools}"
        if not is_personal(each["content"] for each in messages):
            calls = [turn.get("tool_calls") for turn in run["traj"] if turn["role"] == "assistant"]
            yield from itertools.compress(turns(f"airline-{run['task_id']:02}", messages), calls)
