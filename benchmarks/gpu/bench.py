"""What the parts of the GPU benchmark share: the stand-ins, and the name of the machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness.tables import machine
from echodraft.backends.llama.devices import all_devices
from random_models import shapes, standin

# Hybrids with a known text and an MTP head, and their layers, width and vocabulary in a rehearsal.
HYBRIDS = ("4B", "27B-quarter", "35B-A3B-fifth")
_TINY_HYBRID = standin.Shape(4, 256, 256, 1, 1, 16, 50_000)
# Random weights in the shapes of other families: dense, with a sliding window, and with experts.
OTHERS = {
    "Llama-3.1-8B": replace(shapes.SHAPES["Llama-3.1-8B"], layers=32, vocabulary=128_256),
    "Gemma-3-4B": replace(shapes.SHAPES["Gemma-3-4B"], layers=34, vocabulary=262_208),
    "Qwen3-30B-A3B-quarter": replace(shapes.SHAPES["Qwen3-30B-A3B"], layers=12, vocabulary=37_952),
}


@dataclass(frozen=True)
class Bench:
    folder: Path
    llama_server: Path
    rehearses: bool

    def model(self, name: str) -> Path:
        path = self.folder / f"{name}.gguf"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write(name, path.with_suffix(".part")).rename(path)
        return path

    def machine(self) -> str:
        gpus = [device.description for device in all_devices() if device.name != "CPU"]
        return ", ".join([*gpus, machine()]) + (" (a rehearsal, whose speeds mean nothing)" if self.rehearses else "")

    def _write(self, name: str, path: Path) -> Path:
        if name in HYBRIDS:
            shape = standin.SHAPES[name]
            tiny = replace(_TINY_HYBRID, experts=min(shape.experts, 16))
            return standin.write(path, tiny if self.rehearses else shape)
        shape = OTHERS[name]
        sizes = {"layers": 2, "width": 256, "feed_forward": 256, "heads": 4, "kv_heads": 2, "head_size": 64}
        tiny = replace(shape, **sizes, vocabulary=1024, experts=min(shape.experts, 16), window=min(shape.window, 32))
        return shapes.write_model(path, tiny if self.rehearses else shape)
