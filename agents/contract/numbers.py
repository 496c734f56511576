"""The kinds of number that settings take. Each fits a float32 or an int32."""

from typing import Annotated, TypeAlias

from msgspec import Meta

Index: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Size: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31)]
Number: TypeAlias = Annotated[float, Meta(ge=-1e38, le=1e38)]
Positive: TypeAlias = Annotated[float, Meta(gt=0, le=1e38)]
Chance: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Bound: TypeAlias = Number | tuple[Number, ...]  # for all entries, or for each
