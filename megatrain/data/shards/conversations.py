"""Defines a shard of conversations: Megatron's .bin and .idx pair, and a .mask file with one byte for each token.

Each conversation is one document of the index. Its ids are the chat template's, so it need not end in the separator,
and may have that token anywhere.
"""

import os
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from megatrain.data.shards.megatron import TokenShard, mapped_tokens, read_index
from megatrain.errors import UserError

# The bytes of a mask. A first token is never a target, so it can tell that its record began in the document before.
CONTEXT, TARGET, CONTINUES = 0, 1, 2


class ChatCounts(BaseModel):
    """What preparing found in some conversations, for the manifest."""

    targets: int = 0
    longest: tuple[int, str] = (0, "")
    """The most tokens of any one, and its place in the inputs."""
    remarks: dict[str, tuple[int, str]] = {}
    """For each remark of `tokenizer/chat.py`, how many records it applies to, and the place of the first."""

    def add(self, later: "ChatCounts") -> None:
        """Adds the counts of conversations that follow these."""
        self.targets += later.targets
        self.longest = max(self.longest, later.longest, key=lambda longest: longest[0])
        for remark, (count, place) in later.remarks.items():
            before, first_place = self.remarks.get(remark, (0, place))
            self.remarks[remark] = (before + count, first_place)

    def notes(self) -> list[str]:
        """A line for the user on each remark."""
        return [
            f"{count:,} of the conversations {remark}; the first is {place}"
            for remark, (count, place) in self.remarks.items()
        ]


@dataclass(eq=False)
class ChatShard(TokenShard):
    """A shard with a mask. It always comes from a manifest, which has a checksum for each of its three files."""

    @property
    def files(self) -> tuple[str, ...]:
        return *super().files, f"{self.prefix}.mask"

    def check_size(self) -> None:
        super().check_size()
        if (size := os.stat(self.files[2]).st_size) != self.tokens:
            raise UserError(f"{self.files[2]} has {size:,} bytes and should have {self.tokens:,}; copy it again")

    def lengths(self) -> np.ndarray:
        """The tokens of each conversation."""
        return np.array(read_index(self.prefix)[1])

    def read(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `count` tokens from `start` on, and their mask."""
        return mapped_tokens(self)[start : start + count], np.fromfile(self.files[2], np.uint8, count, offset=start)
