"""The vLLM arguments and flags that meshserve lacks: those that it ignores, and those that it refuses."""

# They tune what is not here, or ask for what is always so.
IGNORED_SWITCHES = (
    *("disable_sliding_window", "enable_log_deltas", "headless", "disable_mm_preprocessor_cache"),
    *("async_scheduling", "disable_cascade_attn", "disable_custom_all_reduce", "disable_fastapi_docs"),
    *("disable_frontend_multiprocessing", "disable_hybrid_kv_cache_manager", "disable_log_requests"),
    *("disable_log_stats", "disable_uvicorn_access_log", "enable_auto_tool_choice", "enable_chunked_prefill"),
    *("enable_flashinfer_autotune", "enable_prompt_tokens_details"),
    *("enable_request_id_headers", "enable_server_load_tracking", "enforce_eager"),
    *("fully_sharded_loras", "trust_remote_code", "use_tqdm_on_load", "use_v2_block_manager"),
)
IGNORED_VALUES = (
    *("max_long_partial_prefills", "max_num_partial_prefills", "mm_encoder_tp_mode"),
    *("api_server_count", "chat_template_content_format", "code_revision", "compilation_config", "config_format"),
    *("cudagraph_capture_sizes", "device", "disable_access_log_for_endpoints", "guided_decoding_backend"),
    *("ignore_patterns", "linear_backend", "lora_dtype", "long_prefill_token_threshold"),
    *("max_cudagraph_capture_size", "max_log_len", "max_parallel_loading_workers", "max_seq_len_to_capture"),
    *("mm_processor_cache_gb", "model_impl", "model_loader_extra_config", "moe_backend", "num_scheduler_steps"),
    *("optimization_level", "performance_mode", "preemption_mode", "prefix_caching_hash_algo"),
    *("safetensors_load_strategy", "stream_interval", "structured_outputs_config", "swap_space", "tokenizer_mode"),
    *("tokenizer_pool_size", "uvicorn_log_level"),
)
IGNORED = *IGNORED_SWITCHES, *IGNORED_VALUES
# Ignoring these would change answers, or who can reach them. Each has the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("logits_processors", "middleware", "reasoning_parser", "uds"), ()),
    **{"scheduling_policy": ("fcfs",), "cpu_offload_gb": (0,), "allowed_local_media_path": ("",)},
}
