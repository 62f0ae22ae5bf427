"""The flags of MIOpenDriver's operators, and their defaults."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from opstudy.importers.arguments import BOOLEANS, parse_choice, parse_int
from opstudy.importers.call import UnsupportedCallError

T = TypeVar("T")

# Each entry is letter:long_name=default. A flag without a default is optional or does not affect the case.
COMMON = "i:iter V:verify t:time w:wall F:forw=0 "
POOL = COMMON + (
    "y:win_h=3 x:win_w=3 Z:win_d v:pool_stride_h=1 u:pool_stride_w=1 s:pool_stride_d p:pad_h=0 q:pad_w=0 "
    "o:pad_d m:mode=max M:index_position=0 I:index_type z:pad_mode=default r:pad_val P:print j:in_data "
    "k:out_data l:dump_root "
)
NEW_POOL = POOL + "W:input D:dinput O:output H:doutput"
OLD_POOL = POOL + "n:batchsize=100 c:in_channels=3 D:in_d H:in_h=32 W:in_w=32 d:spatial_dim=2"
RECURRENT = COMMON + (
    "H:hid_h=32 l:num_layer=1 m:mode=tanh b:bias=0 p:inputmode=0 r:bidirection=0 c:fwdtype U:use_dropout=0 "
    "P:dropout=0 L:seed_low M:seed_high a:rnnalgo f:datatype o:dump_output "
)
RNN = RECURRENT + "n:batchsize=4 k:seq_len=1 W:in_h=32 q:use_padding"
RNN_SEQ = RECURRENT + "n:batch_size=4 k:seq_len=10 W:in_vec=32 K:seq_len_array I:io_layout=1"
ADAM = COMMON + (
    "d:dims=64x32x128 l:lr=0.001 1:beta1=0.9 2:beta2=0.999 e:eps=1e-8 W:weight_decay=0 a:amsgrad=0 "
    "m:maximize=0 s:scale=65536 f:found_inf=0 i:iter=10"
)
FLAG_NAMES = {
    flag
    for letter, name in re.findall(r"(\w):(\w+)", " ".join((NEW_POOL, OLD_POOL, RNN, RNN_SEQ, ADAM)))
    for flag in (f"-{letter}", f"--{name}")
}


class Flags:
    """The values of a command's flags, by letter. Every flag takes one value; the last occurrence is used."""

    def __init__(self, table: str, tokens: Sequence[str]) -> None:
        self._values: dict[str, str] = {}
        letters: dict[str, str] = {}
        for entry in table.split():
            letter, (name, _, default) = entry[0], entry[2:].partition("=")
            letters |= {f"-{letter}": letter, f"--{name}": letter}
            self._values[letter] = default
        for index in range(0, len(tokens), 2):
            if tokens[index] not in letters:
                raise UnsupportedCallError(f"{tokens[index]!r:.40} is not a flag of this op")
            if index + 1 == len(tokens):
                raise UnsupportedCallError(f"{tokens[index]} has no value; the line may be truncated")
            self._values[letters[tokens[index]]] = tokens[index + 1]

    def __getitem__(self, letter: str) -> str:
        return self._values.get(letter, "")

    def get_int(self, letter: str) -> int:
        return parse_int(f"-{letter}", self[letter])

    def get_ints(self, letters: str) -> list[int]:
        return list(map(self.get_int, letters))

    def get_choice(self, letter: str, choices: Mapping[str, T]) -> T:
        return parse_choice(f"-{letter}", self[letter], choices)

    def is_enabled(self, letter: str) -> bool:
        return self.get_choice(letter, BOOLEANS)
