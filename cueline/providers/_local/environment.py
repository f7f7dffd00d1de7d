"""Sets the environment variables that the model libraries read once, at import."""

import os

_MAX_ETAG_TIMEOUT_S = 86_400


def configure_environment() -> None:
    """Set the defaults. Call this before importing a model library. Usable existing values are kept."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # By default, OpenMP threads spin for milliseconds after each step, which starves others on busy cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Mirror configurations often set a timeout of years, which overflows the system call's timeout argument.
    etag_timeout_s = os.environ.get("HF_HUB_ETAG_TIMEOUT", "")
    if etag_timeout_s.isdecimal() and int(etag_timeout_s) > _MAX_ETAG_TIMEOUT_S:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_ETAG_TIMEOUT_S)
