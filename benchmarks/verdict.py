"""Counts the injected faults that each rule catches, and its false alarms, on random seeds.

python benchmarks/verdict.py [SEED_COUNT]
"""

import secrets
import sys
from collections import Counter, defaultdict

import opstudy
from opstudy.check.fault_injection import RULES, run_fault_injection
from opstudy.core.device import get_device_name, resolve_device
from opstudy.families import FAMILY_NAMES, get_family


def print_table(counts_by_dtype: dict[str, Counter[str]]) -> None:
    print(f"| dtype | Faults; correct runs | {' | '.join(RULES)} |\n|---|---|{'---|' * len(RULES)}")
    for dtype, counts in [*counts_by_dtype.items(), ("all", sum(counts_by_dtype.values(), Counter()))]:
        cells = [f"{counts[f'caught {rule}']:,}; {counts[f'false alarms {rule}']:,}" for rule in RULES]
        print(f"| {dtype} | {counts['faults']:,}; {counts['correct runs']:,} | {' | '.join(cells)} |")


def main(seed_count: int) -> None:
    device, first_seed = resolve_device(), secrets.randbelow(10**9)
    counts_by_dtype: dict[str, Counter[str]] = defaultdict(Counter)
    correct_scores, fault_scores = [], []
    for family in map(get_family, FAMILY_NAMES):
        for dtype in family.dtypes:
            for seed in range(first_seed, first_seed + seed_count):
                result = run_fault_injection(family, opstudy.cases(family), dtype, device, seed)
                # A fault has no score in a dtype in which it does not change the output.
                faults = [fault for fault in result["faults"] if fault["score"] is not None]
                counts = counts_by_dtype[dtype]
                counts.update({"faults": len(faults), "correct runs": result["sound_runs"]})
                counts.update(f"caught {rule}" for fault in faults for rule in fault["caught_by"])
                counts.update(
                    {f"false alarms {rule}": count for rule, count in result["false_alarms"].items()}
                )
                correct_scores.append(result["worst_sound_score"])
                fault_scores += [
                    (fault["score"], f"{family.name} {dtype}: {fault['fault']}") for fault in faults
                ]
    print(f"{get_device_name(device)}, {seed_count} seeds from {first_seed}. Faults caught; false alarms.\n")
    print_table(counts_by_dtype)
    score, description = min(fault_scores)
    print(f"\nHighest correct score: {max(correct_scores)}. Lowest fault score: {score} ({description}).")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
