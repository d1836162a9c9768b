"""Options that several commands share. Where llama.cpp has the same option, its spelling works too."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str,
    Option(
        "-m",
        "--model",
        "-hf",
        "--hf-repo",
        help="A GGUF file, a model folder or a Hugging Face name (name:quant for GGUF).",
    ),
]
OptionalModel = Annotated[str | None, Option("-m", "--model", help="A model, to check the tokenizer against.")]
Backend = Annotated[str, Option(help="llama.cpp or transformers.")]
Context = Annotated[
    int | None,
    Option(
        "-c",
        "--ctx-size",
        help="Tokens for each request; 0 for the model's own limit. Default: up to 8192.",
    ),
]
Threads = Annotated[int | None, Option("-t", "--threads", help="Threads to use. Default: one a core.", min=1)]
GpuLayers = Annotated[int, Option("-ngl", "--n-gpu-layers", "--gpu-layers", help="Layers on the GPU; -1 for all.")]
MaxTokens = Annotated[int, Option("-n", "--n-predict", "--max-tokens", help="The most tokens to generate.")]
Temperature = Annotated[float, Option("--temp", "--temperature", help="0 is greedy.")]
Seed = Annotated[int | None, Option("-s", "--seed", help="Makes sampling repeatable.")]
Exact = Annotated[
    bool, Option("--exact", help="Never let drafting change a token, even where echodraft's kernels do not run.")
]
Kernels = Annotated[str, Option(help="auto for echodraft's own on the CPU, or stock for llama.cpp's.")]
CacheTypeK = Annotated[str | None, Option("-ctk", "--cache-type-k", help="Of the KV cache's keys: f16, bf16, q8_0...")]
CacheTypeV = Annotated[str | None, Option("-ctv", "--cache-type-v", help="The same for its values. Default: f16.")]
Draft = Annotated[bool, Option("--draft/--no-draft", help="Whether to draft.")]
DraftModel = Annotated[
    str | None,
    Option("-md", "--model-draft", help="A draft head's file, or a small model with the same vocabulary."),
]
Head = Annotated[bool, Option("--head/--no-head", help="Whether to guess with the model's own draft head.")]
General = Annotated[
    bool,
    Option("--general-corpus/--no-general-corpus", help="Whether to guess from the corpus that ships with echodraft."),
]
TemplateFile = Annotated[
    Path | None, Option("--chat-template-file", help="A Jinja chat template, in place of the model's own.")
]
TopK = Annotated[int, Option(help="0 is off.")]
TopP = Annotated[float, Option(help="1 is off.")]
MinP = Annotated[float, Option(help="0 is off.")]
Static = Annotated[Path | None, Option("-lcs", "--lookup-cache-static", "--static", help="A static cache file.")]
Dynamic = Annotated[
    Path | None, Option("-lcd", "--lookup-cache-dynamic", "--dynamic", help="A file that keeps outputs across runs.")
]
ReadOnlyDynamic = Annotated[
    Path | None, Option("-lcd", "--lookup-cache-dynamic", "--dynamic", help="A dynamic cache. It is only read.")
]
CacheRam = Annotated[
    int | None,
    Option(
        "-cram",
        "--cache-ram",
        help="MiB for prompts that were read; -1 is no limit. Default: 2048, at most half of what is free.",
    ),
]
CacheDir = Annotated[Path | None, Option(help="A folder that keeps prompts that were read, for later runs.")]
CacheDirSize = Annotated[int, Option(help="The most MiB to keep there.")]
Rule = Annotated[str, Option(help="mixer, or classic for llama.cpp's rule.")]
Longest = Annotated[
    int | None, Option("--spec-draft-n-max", help="The longest draft. Default: 64, or 8 for classic.", min=0, max=255)
]
Prompts = Annotated[
    list[Path] | None,
    Option("-f", "--file", help="Your prompts: JSONL, an OpenAI batch file or a folder. Default: built-in ones."),
]
Limit = Annotated[int | None, Option(help="Use only this many prompts of each workload.", min=1)]
Output = Annotated[Path, Option("-o", "--output", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
