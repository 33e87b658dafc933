"""The arguments and flags of vLLM 0.36 that meshserve has no setting for: those that it ignores, and those it refuses.

docs/from-vllm.md lists them, and a test keeps it in step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# They tune what is not here, or ask for what is always so.
IGNORED_SWITCHES = _names("""
    aggregate_engine_logging allow_deprecated_quantization async_scheduling checkpoint_prepare_on_startup
    cohere_is_reasoning_model cudagraph_metrics dcp_q_replicate disable_cascade_attn disable_chunked_mm_input
    disable_custom_all_reduce disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_mm_preprocessor_cache disable_nccl_for_dp_synchronization disable_sliding_window
    enable_auto_tool_choice enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo
    enable_ep_weight_filter enable_eplb enable_extensible_kv_cache enable_fault_tolerance enable_flash_late_interaction
    enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing enable_logging_iteration_details
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_mfu_metrics
    enable_nccl_comm_suspend enable_per_request_metrics enable_prefill_hold
    enable_server_load_tracking enable_shm_tensor_arena enable_tokenizer_info_endpoint enforce_eager
    fail_on_environ_validation fully_sharded_loras jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill
    log_error_stack long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
    monokernel numa_bind ray_workers_use_nsight release_weight_page_cache scheduler_reserve_full_isl
    shuffle_safetensors_files skip_mm_profiling sleep_mode_offload_cudagraph specialize_active_lora swa_bounded_replay
    trust_remote_code trust_request_mm_kwargs use_fp64_gumbel use_replayssm use_tqdm_on_load use_v2_block_manager
""")
IGNORED_VALUES = _names("""
    additional_config all2all_backend all2all_timeout_seconds anthropic_disabled_thinking_effort api_server_count
    async_scheduling_depth attention_config cache_aware_admission_threshold cache_aware_admission_window
    chat_template_content_format code_revision cohere_format compilation_config config_format
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds custom_histogram_buckets data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_supervisor_port dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size decode_context_parallel_size
    device distributed_timeout_seconds dp_supervisor_probe_failure_threshold
    dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval elastic_ep_max_dp_size
    encoder_cache_size endpoint_plugin_stop_timeout engram_config eplb_config expert_placement_strategy
    fault_tolerance_config fingerprint_mode fingerprint_value gdn_prefill_backend guided_decoding_backend ir_op_priority
    jit_monitor_mode kda_decode_backend kda_prefill_backend kernel_config kv_cache_metrics_sample kv_offloading_backend
    linear_backend long_prefill_token_threshold lora_dtype lora_split_k_reduction mamba_backend mamba_block_size
    mamba_cache_dtype mamba_cache_philox_rounds mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm
    max_async_kv_loads_per_step max_cudagraph_capture_size max_expert_lora_rank max_long_partial_prefills
    max_lora_cls_labels max_num_active_seqs max_num_inflight_kv_loads max_num_partial_prefills max_num_scheduled_tokens
    max_parallel_loading_workers max_seq_len_to_capture mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode
    mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
    mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc model_impl model_loader_extra_config
    model_share_config moe_backend num_scheduler_steps offload_backend offload_num_in_group offload_prefetch_step
    optimization_level per_request_spec_decode_metrics performance_mode pp_microbatch_min_tokens preemption_mode
    prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval
    prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location renderer_num_workers
    replayssm_buffer_len safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
    show_hidden_metrics_for_version sleep_mode_backend sparse_indexer_topk_backend sse_keep_alive_interval
    stream_interval swap_space tokenizer_mode tokenizer_pool_size ubatch_size uvicorn_log_level video_pruning_method
    video_pruning_rate watchdog_config watermark
""")
IGNORED_LISTS = _names("""
    collect_detailed_traces cpu_offload_params cudagraph_capture_sizes ignore_patterns numa_bind_cpus numa_bind_nodes
    offload_params sleep_preserve_parameter_names
""")
IGNORED = *IGNORED_SWITCHES, *IGNORED_VALUES, *IGNORED_LISTS
# Flags of the server that vLLM's `EngineArgs` have too, or once had.
SERVER_ONLY = _names("""
    disable_access_log_for_endpoints disable_fastapi_docs disable_log_requests disable_log_stats
    disable_uvicorn_access_log enable_log_deltas enable_log_requests enable_prompt_tokens_details
    enable_request_id_headers headless max_log_len max_num_queued_reqs max_num_queued_tokens otlp_traces_endpoint
    served_model_name shutdown_timeout
""")


class Unsupported(NamedTuple):
    """An argument that cannot be ignored, since that would change answers or who can reach them."""

    advice: str
    # "switch", "value" or "list".
    takes: str = "value"
    # The values that ask for nothing, besides None and an empty one.
    harmless: tuple[object, ...] = ()


def _each(names: str, *details: Any) -> dict[str, Unsupported]:
    return dict.fromkeys(_names(names), Unsupported(*details))


_NO_PLUGINS = "meshserve loads no plugins, so leave it out"
_NO_SUCH_FEATURE = "meshserve has no such feature, so leave it out"
_REPLICAS = "run the same command on every host, with --data-parallel-size, --nnodes, --node-rank and --master-addr"
_PROXY = "put a proxy in front of the server for that"
_FIT = "make the model fit with --quantization, --tensor-parallel-size or a 4-bit checkpoint"
UNSUPPORTED = {
    **_each("io_processor_plugin model_class_overrides reasoning_parser_plugin scheduler_cls", _NO_PLUGINS),
    **_each("tool_parser_plugin worker_extension_cls", _NO_PLUGINS),
    **_each("worker_cls", _NO_PLUGINS, "value", ("auto",)),
    **_each("logits_processors", "use structured_outputs, logit_bias or bad_words"),
    **_each("masked_token_ids", "give those tokens a logit_bias of -100 in each request", "list"),
    **_each("middleware ssl_ciphers uds", _PROXY),
    **_each("enable_ssl_refresh", "restart the server when its certificate changes", "switch"),
    **_each("data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local", _REPLICAS),
    **_each("data_parallel_start_rank headless_client_handshake_address", _REPLICAS),
    **_each(
        "data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb", _REPLICAS, "switch"
    ),
    **_each("enable_elastic_ep", "start it again with another --data-parallel-size", "switch"),
    **_each("prefill_context_parallel_size", "use --tensor-parallel-size", "value", (1,)),
    **_each("device_ids", "set CUDA_VISIBLE_DEVICES", "list"),
    **_each("cpu_offload_gb offload_group_size", _FIT, "value", (0,)),
    **_each("grpc", "gRPC is always served, on --grpc-port, with meshserve's own messages", "switch"),
    **_each("hf_config_path", "use --hf-overrides"),
    **_each("quantization_config", "use --quantization, or `meshserve convert --quantize`"),
    **_each("kv_cache_dtype_skip_layers", "leave out --kv-cache-dtype", "list"),
    **_each("logprobs_mode", "logprobs are always the model's own", "value", ("raw_logprobs",)),
    **_each("allowed_local_media_path", "send images as data: URLs"),
    **_each("media_io_kwargs", "prepare the images in the client"),
    **_each("interleave_mm_strings", "put each image's placeholder in the text", "switch"),
    **_each("lora_target_modules", "an adapter is always applied whole", "list"),
    **_each("default_mm_loras", "name the adapter as the request's model"),
    **_each(
        "enable_lora_embedding_modules enable_tower_connector_lora", "merge such an adapter into the model", "switch"
    ),
    **_each("enable_mixed_moe_lora_format enable_moe_shared_loras", "merge such an adapter into the model", "switch"),
    **_each("tool_server", "run the tools in the client"),
    **_each("tool_strict_level", "set tool_choice to required to have arguments checked", "value", ("auto", "off")),
    **_each("reasoning_config reasoning_effort_map", "use --default-chat-template-kwargs or --chat-template"),
    **_each("chat_template_config", "use --chat-template"),
    **_each("logging_config", "use --log-level, and collect standard error"),
    **_each("weight_transfer_config", "use LLM.update_weights"),
    **_each(
        "aux_output_config diffusion_config ec_events_config ec_manager_config ec_transfer_config", _NO_SUCH_FEATURE
    ),
    **_each("kv_events_config mm_tensor_refs_config watermark_config", _NO_SUCH_FEATURE),
    **_each(
        "enable_mm_embeds enable_prompt_embeds enable_prompt_token_ids enable_scale_out", _NO_SUCH_FEATURE, "switch"
    ),
    **_each("enable_return_routed_experts enable_trace_replay mm_encoder_only", _NO_SUCH_FEATURE, "switch"),
    **_each("return_sampling_mask tokens_only", _NO_SUCH_FEATURE, "switch"),
}


def refused(arguments: Mapping[str, Any]) -> dict[str, str]:
    """What to do about each of these arguments that asks for something unsupported."""
    return {
        name: UNSUPPORTED[name].advice
        for name, value in arguments.items()
        if name in UNSUPPORTED and value and str(value) not in map(str, UNSUPPORTED[name].harmless)
        if value not in ("0.0", "{}", "[]")
    }
