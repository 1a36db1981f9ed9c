"""What a user may put in kv_connector_extra_config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, get_type_hints

from ..errors import InvalidError


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str | None = None
    listen: str | None = None
    advertise: str | None = None
    key_file: str | None = None
    transports: str | None = None
    lease: float | int = 30
    timeout: float | int = 60
    legacy_ipc: bool = False
    staging_bytes: int | None = None
    threads: int | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        kinds = get_type_hints(cls)
        for key, value in given.items():
            where = f"kv_connector_extra_config's {key!r}"
            if key not in kinds:
                raise InvalidError(f"{where} is none of {', '.join(kinds)}")
            if not isinstance(value, kinds[key]) or isinstance(value, bool) != (kinds[key] is bool):
                kind = getattr(kinds[key], "__name__", kinds[key])
                raise InvalidError(f"{where} is {value!r}, and must be of the type {kind}")
            if type(value) in (int, float) and not 0 < value < math.inf:
                raise InvalidError(f"{where} is {value!r}, and must be positive")
        return cls(**given)
