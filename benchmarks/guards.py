"""What the guards add to a timed `quick` study in a warm process.

python benchmarks/guards.py
"""

import time

import opstudy
from opstudy.families import FAMILY_NAMES

# The best round counts, which excludes the first round's compilation and the noise of a busy machine.
ROUNDS = 5


def time_study(family: str, guards: bool) -> float:
    start = time.perf_counter()
    opstudy.study(family, guards=guards)
    return time.perf_counter() - start


def main() -> None:
    times = {}
    for family in FAMILY_NAMES:
        rounds = [(time_study(family, False), time_study(family, True)) for _ in range(ROUNDS)]
        times[family] = [min(values) for values in zip(*rounds, strict=True)]
    times["all"] = [sum(values) for values in zip(*times.values(), strict=True)]
    for name, (unguarded, guarded) in times.items():
        print(
            f"{name:9} {unguarded:.2f} s unguarded, {guarded:.2f} s guarded: {guarded / unguarded - 1:+.0%}"
        )


if __name__ == "__main__":
    main()
