"""What is moved, and what kv-tools aims at."""

from dataclasses import dataclass

TOKENS = (128, 8192, 81920)
LONG = 8192
LANES = ("host", "tcp")

# With the larger model, the longest sequence and its copies would take 20 GiB.
LLAMA = {"Llama-3.1-8B": "--model llama-3.1-8b", "Llama-3.2-1B": "--layers 16 --kv-heads 8 --head-dim 64"}
DEEPSEEK = {"DeepSeek-V3": "--model deepseek-v3", "DeepSeek-V2-Lite": "--model deepseek-v2-lite"}


@dataclass(frozen=True)
class Split:
    tp: int
    block: int

    # This order has a block's layers side by side, which gives the peers their longest runs.
    order: str = "trtllm"

    @property
    def flags(self) -> str:
        return f"--tp {self.tp} --block {self.block} --order {self.order}"


@dataclass(frozen=True)
class Case:
    title: str
    models: dict[str, str]
    source: Split
    target: Split
    targets: dict[str, float]  # of long transfers on each lane, in times the faster peer's speed

    def model(self, tokens: int) -> tuple[str, str]:
        """Its name and its flags."""
        return list(self.models.items())[tokens > LONG]

    def goal(self, lane: str, tokens: int) -> float | None:
        if lane == "host":
            return self.targets.get(lane, 1) if tokens >= LONG else 1
        return self.targets.get(lane)

    @property
    def keeps_blocks(self) -> bool:
        return (self.source.block, self.source.order) == (self.target.block, self.target.order)


CASES = {
    "equal": Case("Equal layouts, TP 4", LLAMA, Split(4, 32), Split(4, 32), {"host": 1.5, "tcp": 1}),
    "reshard": Case("TP 4 to TP 2", LLAMA, Split(4, 32), Split(2, 32), {}),
    "reorder": Case(
        "TP 4 to TP 2, other blocks and order",
        LLAMA,
        Split(4, 32),
        Split(2, 64, "vllm"),
        {"host": 3, "tcp": 2},
    ),
    "mla": Case("DeepSeek MLA, TP 2", DEEPSEEK, Split(2, 64), Split(2, 64), {}),
}
