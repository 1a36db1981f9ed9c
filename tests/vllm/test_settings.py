import pytest

import kvtools as kv
from kvtools.vllm.settings import Settings


@pytest.mark.parametrize(
    "given",
    [
        {"leese": 5},
        {"lease": "5"},
        {"lease": 0},
        {"timeout": float("nan")},
        {"threads": True},
        {"legacy_ipc": 1},
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_by_name(given):
    with pytest.raises(kv.InvalidError, match=f"kv_connector_extra_config's '{next(iter(given))}' is"):
        Settings.read(given)
