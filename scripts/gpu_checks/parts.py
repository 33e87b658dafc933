"""What a run consists of, in order: right answers, timings, and the sweep."""

import shutil
from typing import Any

from gpu_checks.runner import Stage
from gpu_checks.task import Task
from meshserve.kernels_pallas.tuning_table import CardTuning

DEFAULT_PARTS = (
    *("kernels", "answers", "recent_kernels", "fp8", "four_bit", "experts", "skinny_matmul", "self_check", "sanitizer"),
    *("first_start", "streams", "awq_stream", "kernel_speed"),
    "sweep",
)
PARTS = (*DEFAULT_PARTS, "ready", "wide_sweep")

# The attention layers that are checked, as `attention_shape` takes them.
_LAYERS: dict[str, dict[str, Any]] = {
    "Llama-8B": {},
    "Llama-8B, FP8 cache": {"fp8_cache": True},
    "head size 64": {"heads": 9, "kv_heads": 3, "head_dim": 64, "dtype": "float16", "page_size": 32},
    "head size 96, FP8 cache": {"heads": 4, "kv_heads": 4, "head_dim": 96, "fp8_cache": True, "window": 300},
    "head size 256": {"heads": 8, "kv_heads": 4, "head_dim": 256, "dtype": "float16", "window": 1000, "soft_cap": 2.0},
}
_RECENT_LAYERS: dict[str, dict[str, Any]] = {
    "latent": {"heads": 16, "kv_heads": 1, "head_dim": 576, "latent_size": 512},
    "head size 512": {"heads": 16, "kv_heads": 2, "head_dim": 512},
    "bidirectional images": {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 1024, "bidirectional_images": True},
    "sinks": {"heads": 64, "kv_heads": 8, "head_dim": 64, "window": 128, "has_sinks": True},
}
_KERNELS = "fused decode", "separate decode", "prefill"
_SCALES = "row", "block"
# Each format of 4-bit weights, and whether it is checked as experts.
_FOUR_BIT_LAYERS = {"GPTQ": False, "NVFP4": False, "MXFP4": True, "AWQ": False}
# The rest are left to `wide_sweep`.
_COMMONEST_WORKLOADS = "decode/128", "prefill/128"
# With more, the self-check of its further tile sizes would hold up the whole wave.
_SKINNY_MATMUL_ROWS = 32
_MEMCHECK = "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "10", "--error-exitcode", "12"
_VMM_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "vmm"}


def card_stage() -> Stage:
    return Stage([_task("card", "", "card:describe")], seconds=30)


def stages(card: dict[str, Any], tuning: CardTuning, tiny: bool) -> list[Stage]:
    """Every stage. `card` has the figures of `card_stage`, and `tuning` is the baseline for the sweep."""

    def few(tasks: list[Task], count: int = 1) -> list[Task]:
        """These tasks, of which a tiny run takes only the last."""
        return tasks[-count:] if tiny else tasks

    answers = [_task("answers", backend, "engine:answers", backend=backend) for backend in ("pallas", "xla")]
    self_checks = [
        _task("self_check", _case_of(change), "steps:self_check", change=change)
        for change in ({"fused_decode": False}, {"skinny_matmul_rows": _SKINNY_MATMUL_ROWS}, {})
    ]
    matmuls = [
        *few([_task("fp8", f"{s} scales", "kernels:fp8", scales=s) for s in _SCALES]),
        *few([_task("experts", f"{s or 'no'} scales", "kernels:experts", scales=s) for s in (*_SCALES, None)]),
        _task("skinny_matmul", "", "kernels:skinny_matmul"),
    ]
    four_bit = [
        _task("four_bit", kind + " experts" * grouped, "kernels:four_bit", kind=kind, grouped=grouped)
        for kind, grouped in _FOUR_BIT_LAYERS.items()
    ]
    speeds = [
        _task("kernel_speed", step + ", FP8 cache" * fp8_cache, f"speed:{step}", fp8_cache=fp8_cache)
        for fp8_cache in ([False] if tiny else [False, True])
        for step in ("decode", "prefill")
    ]
    speeds += [
        _task("kernel_speed", "FP8 matmuls", "speed:fp8"),
        _task("kernel_speed", "4-bit matmuls", "speed:four_bit"),
        _task("kernel_speed", "experts", "speed:experts"),
    ]
    common = [workload for workload in card["tilings"] if workload in _COMMONEST_WORKLOADS]
    rare = [workload for workload in card["tilings"] if workload not in _COMMONEST_WORKLOADS]
    return [
        Stage(few(_attention_tasks(card), 2), seconds=50, gib_each=3),
        Stage([*few(answers), *few(self_checks), *matmuls], seconds=60, gib_each=5),
        Stage([*few(_recent_tasks(), 2), *few(four_bit)], seconds=40, gib_each=3),
        Stage(few(_sanitizer_tasks(tiny)), seconds=35, gib_each=6),
        Stage([_task("first_start", "", "engine:start")], seconds=75),
        Stage([_task("ready", "", "engine:start")], seconds=25),
        Stage([_task("streams", "", "engine:streams")], seconds=85),
        Stage([_task("awq_stream", "", "engine:awq_stream")], seconds=50),
        Stage(speeds, seconds=30, gib_each=9),
        Stage(few(_tiling_tasks("sweep", card, common)), seconds=40, gib_each=3.25),
        Stage(few(_option_tasks(tuning), 3), seconds=65, gib_each=9),
        Stage(_collective_tasks(card, tuning), seconds=65, gib_each=9),
        Stage(_tiling_tasks("wide_sweep", card, rare), seconds=100, gib_each=6),
    ]


def _attention_tasks(card: dict[str, Any]) -> list[Task]:
    # Blackwell's pairing of Hopper's copies with Ampere's matmuls also runs on Hopper. Decode is the same on both.
    as_blackwell = _task("kernels", "prefill with mma, Llama-8B", "kernels:attention", kernel="prefill with mma")
    return [as_blackwell] * card["has_wgmma"] + [
        _task("kernels", f"{kernel}, {name}", "kernels:attention", kernel=kernel, **layer)
        for name, layer in _LAYERS.items()
        for kernel in _KERNELS
    ]


def _recent_tasks() -> list[Task]:
    """The attention of DeepSeek, Gemma and gpt-oss, and Qwen3.5's delta rule."""
    attention = [
        _task("recent_kernels", f"{kernel}, {name}", "kernels:attention", kernel=kernel, **layer)
        for name, layer in _RECENT_LAYERS.items()
        for kernel in _KERNELS
        if (kernel, name) != ("fused decode", "latent")
    ]
    return [*attention, _task("recent_kernels", "delta rule", "kernels:delta_rule")]


def _sanitizer_tasks(tiny: bool) -> list[Task]:
    sanitizer = None if tiny else shutil.which("compute-sanitizer")
    if not (sanitizer or tiny):
        return [_task("sanitizer", "", "kernels:no_sanitizer")]
    tasks = [
        *(_task("sanitizer", kernel, "kernels:attention", kernel=kernel, judged=False) for kernel in _KERNELS),
        _task("sanitizer", "FP8 matmuls", "kernels:fp8", scales="block", judged=False),
        _task("sanitizer", "4-bit matmuls", "kernels:four_bit", kind="AWQ", grouped=True, judged=False),
        _task("sanitizer", "experts", "kernels:experts", scales=None, judged=False),
    ]
    # With an allocation for each array, an access past its end does not land in JAX's pool.
    environment = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    wrapper = (sanitizer, *_MEMCHECK) if sanitizer else ()
    return [task._replace(environment=environment, wrapper=wrapper) for task in tasks]


def _tiling_tasks(part: str, card: dict[str, Any], workloads: list[str]) -> list[Task]:
    return [
        _task(part, f"{name} {'-'.join(map(str, sizes.values()))}", "tilings:compare", workload_name=name, sizes=sizes)
        for name in workloads
        for sizes in card["tilings"][name]
    ]


def _option_tasks(tuning: CardTuning) -> list[Task]:
    changes = [
        {"fused_decode": not tuning.fused_decode},
        {"stable_temporaries": not tuning.stable_temporaries},
        {"skinny_matmul_rows": 0 if tuning.skinny_matmul_rows else _SKINNY_MATMUL_ROWS},
        {"triton_matmuls": not tuning.triton_matmuls},
    ]
    return _step_tasks(tuning, changes, cards=1)


def _collective_tasks(card: dict[str, Any], tuning: CardTuning) -> list[Task]:
    change = {"collectives_in_graphs": not tuning.collectives_in_graphs}
    return _step_tasks(tuning, [change], card["count"]) if card["count"] > 1 else []


def _step_tasks(tuning: CardTuning, changes: list[dict[str, Any]], cards: int) -> list[Task]:
    """Each change, and the baseline twice, to see how far two processes differ for no reason."""

    def task(case: str, change: dict[str, Any]) -> Task:
        where = f" on {cards} cards" if cards > 1 else ""
        needs_vmm = change.get("stable_temporaries", tuning.stable_temporaries)
        steps = _task("sweep", case + where, "steps:time_steps", change=change, cards=cards)
        return steps._replace(environment=_VMM_ALLOCATOR if needs_vmm else {})

    changed = [task(_case_of(change), change) for change in [*changes, {}]]
    return [*changed, task("the baseline again", {})]


def _case_of(change: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}".lower() for name, value in change.items()) or "the baseline"


def _task(part: str, case: str, function: str, **arguments: Any) -> Task:
    return Task(part, case, f"gpu_checks.tasks.{function}", arguments)
