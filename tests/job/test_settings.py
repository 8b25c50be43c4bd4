"""Reading the settings from the environment, and the arithmetic of `CommStats`."""

import pytest

from horosign import CommStats
from horosign._job.settings import read_settings


@pytest.mark.parametrize("prefix", ["HOROSIGN_", "HOROVOD_"])
@pytest.mark.parametrize(
    ("suffix", "text", "field", "default", "value"),
    [
        ("FUSION_THRESHOLD", "0", "fusion_bytes", 16 << 20, 0),
        ("FUSION_THRESHOLD", " 67108864\r\n", "fusion_bytes", 16 << 20, 64 << 20),
        ("TIMELINE", "a b.json", "timeline", None, "a b.json"),
        ("TIMELINE", "DYNAMIC", "timeline", None, None),
        ("STALL_CHECK_DISABLE", "1", "stall_warning_seconds", 60, 0),
        ("STALL_CHECK_DISABLE", "0", "stall_warning_seconds", 60, 60),
        ("STALL_CHECK_TIME_SECONDS", "2.5", "stall_warning_seconds", 60, 2.5),
        ("STALL_SHUTDOWN_TIME_SECONDS", "90", "stall_shutdown_seconds", 0, 90),
        ("LOG_LEVEL", "Error", "log_warnings", True, False),
        ("LOG_LEVEL", "TRACE", "log_warnings", True, True),
        ("LOG_HIDE_TIME", "1", "log_time", True, False),
        ("TIMEOUT_SECONDS", "7", "timeout_seconds", 300, 7),
        ("COMM_INFO", "true", "comm_info", False, True),
    ],
)
def test_a_setting_is_read_under_either_name(prefix, suffix, text, field, default, value):
    assert getattr(read_settings({prefix + suffix: ""}), field) == default
    assert getattr(read_settings({prefix + suffix: text}), field) == value


def test_horosigns_name_wins():
    environ = {"HOROSIGN_FUSION_THRESHOLD": "1", "HOROVOD_FUSION_THRESHOLD": "2"}
    assert read_settings(environ).fusion_bytes == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("HOROVOD_FUSION_THRESHOLD", "64MB"),
        ("HOROSIGN_FUSION_THRESHOLD", "-1"),
        ("HOROSIGN_FUSION_THRESHOLD", "1e30"),
        ("HOROSIGN_TIMEOUT_SECONDS", "0"),
        ("HOROSIGN_TIMEOUT_SECONDS", "nan"),
        ("HOROVOD_LOG_LEVEL", "loud"),
        ("HOROSIGN_COMM_INFO", "2"),
        ("HOROSIGN_GPU_TRANSPORT", "gloo"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, text):
    with pytest.raises(ValueError, match=f"{name} is '{text}'; set it to"):
        read_settings({name: text})


def test_rates_leave_out_the_setup():
    stats = CommStats(bytes_sent=9_000_000, setup_bytes_sent=1_000_000, steps=4)
    assert (stats.per_step(), stats.per_item(8), CommStats().per_step()) == (2, 0.25, 0)
    assert stats - CommStats(bytes_sent=9_000_000, steps=1) == CommStats(
        setup_bytes_sent=1_000_000, steps=3
    )
    assert "2 MB over 4 steps" in stats.report() and "0.25 MB" in stats.report(items_per_step=8)
    with pytest.raises(ValueError, match="n is 0"):
        stats.per_item(0)
