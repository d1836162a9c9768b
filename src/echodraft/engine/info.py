"""What there is to know about a loaded engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class EngineInfo:
    n_ctx: int
    slots: int
    threads: int  # 0 if the back end chooses
    kernels: str
    own_kernels: bool
    fallback_ops: Sequence[str]
    exact: bool  # whether drafting leaves every bit alone: by construction, or as far as a probe can tell
    promise: str  # the same for the user, with what else can change the output
    width: int  # the rows that decoding passes are padded to, or 0
    head: str | None
    could_learn: bool  # whether it has no head, and would use one that `learn` made
    draft_sources: Sequence[str]  # the names of all that vote beside lookup
    prompt_cache: str  # its limits, and the files that it started with
    load_seconds: Mapping[str, float]  # by step

    def report(self) -> dict[str, object]:
        return {"kernels": self.kernels, "exact": self.exact, "head": self.head}

    def summary(self) -> str:
        """Say in one line which kernels run, whether drafting can change the output, and which head is in use."""
        gaps = f" (left to llama.cpp: {', '.join(self.fallback_ops)})" if self.fallback_ops else ""
        head = f" Draft head: {self.head}." if self.head else ""
        return f"Kernels: {self.kernels}{gaps}. {self.promise}{head}"

    def load_summary(self) -> str:
        steps = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.load_seconds.items() if seconds >= 0.05)
        return f"Loaded in {sum(self.load_seconds.values()):.1f} s{f' ({steps})' if steps else ''}."
