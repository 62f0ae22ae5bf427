"""Prints the fraction of rows whose times agree within 2% or 0.2 µs between two equal runs.

python benchmarks/repeatability.py DIRECTORY DIRECTORY
"""

import sys

import opstudy
from opstudy.core.run_data import KEY_COLUMNS

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE_US = 0.02, 0.2


def main(first_directory: str, second_directory: str) -> None:
    first, second = (
        opstudy.load(directory).frame.dropna(subset="device_us")
        for directory in (first_directory, second_directory)
    )
    pairs = first.merge(second[[*KEY_COLUMNS, "device_us"]], on=KEY_COLUMNS, suffixes=("", "_second"))
    difference_us = (pairs.device_us - pairs.device_us_second).abs()
    agrees = difference_us <= (RELATIVE_TOLERANCE * pairs.device_us).clip(lower=ABSOLUTE_TOLERANCE_US)
    for name, group in [*agrees.groupby(pairs.method), *agrees.groupby(pairs.family), ("all", agrees)]:
        print(f"{name:18} {group.mean():6.1%} of {len(group):,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
