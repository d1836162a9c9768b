"""api.pyi is written by hand, so it is compared with the bindings that it describes."""

import ast
import ctypes
from pathlib import Path

from echodraft.backends.llama import api

STUB = ast.parse(Path(api.__file__).with_suffix(".pyi").read_text("utf-8"))
SIMPLE_TYPES = {"bool": {ctypes.c_bool}, "bytes": {ctypes.c_char_p}, "None": {None, ctypes.c_void_p}}


def test_each_function_has_the_arguments_that_are_declared():
    functions = [node for node in STUB.body if isinstance(node, ast.FunctionDef)]
    assert len(functions) > 70
    for function in functions:
        bound = getattr(api, function.name)
        declared = [*(argument.annotation for argument in function.args.posonlyargs), function.returns]
        for annotation, real in zip(declared, [*bound.argtypes, bound.restype], strict=True):
            assert real in SIMPLE_TYPES.get(ast.unparse(annotation), {real}), function.name


def test_each_structure_has_the_fields_that_are_declared():
    for structure in (node for node in STUB.body if isinstance(node, ast.ClassDef)):
        declared = {node.target.id for node in structure.body if isinstance(node, ast.AnnAssign)} - {"arrays"}
        assert declared <= {field[0] for field in getattr(getattr(api, structure.name), "_fields_", ())}
