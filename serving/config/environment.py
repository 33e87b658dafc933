"""Environment variables. Those of vLLM's that bear on privacy or exposure are honoured, and the rest get a notice."""

import logging
import os

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "MESHSERVE_CLUSTER_SECRET"
_HONOURED = {
    *(
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        "VLLM_API_KEY",
        "VLLM_CONFIGURE_LOGGING",
        "VLLM_ENABLE_RESPONSES_API_STORE",
        "VLLM_HOST_IP",
        "VLLM_LOGGING_LEVEL",
        "VLLM_SERVER_DEV_MODE",
    ),
    *("VLLM_IMAGE_FETCH_TIMEOUT", "VLLM_MAX_IMAGE_PIXELS", "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "VLLM_MAX_N_SEQUENCES"),
    *("VLLM_MAX_TOKENIZE_TOKENS", "VLLM_MEDIA_URL_ALLOW_REDIRECTS"),
    # No usage statistics are ever sent.
    *("VLLM_DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"),
}


def shared_secret() -> str:
    # One read from a file often ends in a newline on some hosts and not on others.
    return os.environ.get(SECRET_VARIABLE, "").strip()


def is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "false")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def limit(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not text.isdecimal():
        raise ValueError(f"${variable} must be a whole number, not {text!r}")
    # To vLLM, zero is no limit.
    return int(text) or None


def lowered(ours: float, variable: str, unit: int = 1) -> float:
    """One of our limits, or the variable's if that is lower."""
    return min(ours, (limit(variable) or ours) * unit)


def check() -> None:
    for variable in _HONOURED:
        if variable.startswith(("VLLM_MAX_", "VLLM_IMAGE_")):
            limit(variable)
    if ignored := sorted(name for name in os.environ if name.startswith("VLLM_") and name not in _HONOURED):
        logger.warning("Ignoring vLLM variables that have no effect in meshserve: %s", ", ".join(ignored))
