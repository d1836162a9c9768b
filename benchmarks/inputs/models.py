"""Write a model for the benchmarks. The file's name says which:

Q4_K.gguf               two random layers of Llama-3.1-8B's shape, all of that weight type
Gemma-3-4B.gguf         a few random layers of a model in random_models/shapes.py
4B-Q4_K.gguf            a stand-in from random_models/standin.py, of that weight type
SmolLM3-3B-Q4_K_M.gguf  a real model, converted and quantised: one of REAL_MODELS, and a type
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from echodraft.models.finding import find_gguf
from random_models import shapes, standin

STAND_IN = "4B-Q4_K"
WEIGHT_TYPES = ("Q4_K", "IQ4_XS", "IQ3_S")
REAL_MODELS = {
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite-1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
    **{f"SmolLM2-{size}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")},
}


def make_model(path: Path) -> None:
    """A file that is there already is kept."""
    if path.exists():
        return
    name = path.stem
    size, _, weight_type = name.rpartition("-")
    unfinished = path.with_suffix(".part")
    if name in Type.__members__:
        shapes.write_model(unfinished, replace(shapes.SHAPES["Llama-3.1-8B"], types=(Type[name], Type[name])))
    elif name in shapes.SHAPES:
        shapes.write_model(unfinished, shapes.SHAPES[name])
    elif size in standin.SHAPES:
        standin.write(unfinished, standin.SHAPES[size], kind=Type[weight_type])
    else:
        shutil.copyfile(find_gguf(f"{REAL_MODELS[size]}:{weight_type}"), unfinished)
    unfinished.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    make_model(parser.parse_args().path)


if __name__ == "__main__":
    main()
