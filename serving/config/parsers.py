"""vLLM's names for the parsers of reasoning and of tool calls that meshserve has."""

REASONING_PARSERS = (
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "mistral",
    "openai_gptoss",
    "qwen3",
)
TOOL_CALL_PARSERS = (
    *("deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "hermes", "kimi_k2", "llama3_json", "llama4_json"),
    *("mistral", "openai", "phi4_mini_json", "pythonic", "qwen3_coder", "qwen3_json", "qwen3_xml"),
)
