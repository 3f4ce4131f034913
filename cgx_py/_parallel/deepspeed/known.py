"""The versions and options of DeepSpeed whose traffic CGX knows."""

import sys
from typing import Any

_VERSIONS = "0.18", "0.19", "0.20"
# Those that derive from them, such as ZenFlow's and SuperOffload's, send in their own ways.
_ZERO_OPTIMIZERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
# Of "zero_optimization", by their names in the code. All others must keep their defaults.
_OPTIONS = {
    *("stage", "contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "overlap_comm"),
    *("use_multi_rank_bucket_allreduce", "round_robin_gradients", "parameter_alignment"),
    *("allgather_partitions", "allgather_bucket_size", "allgather_sequential"),
    *("compute_grad_norm", "retain_gpu_grad_partition_until_step", "ignore_unused_parameters"),
    *("offload_param", "offload_optimizer", "sub_group_size", "legacy_stage1"),
    *("cpu_offload", "cpu_offload_param", "cpu_offload_use_pin_memory"),
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "module_granularity_threshold", "leaf_module"),
    *("load_from_fp32_weights", "elastic_checkpoint", "pipeline_loading_checkpoint"),
    *("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
    *("memory_efficient_linear", "override_module_apply", "log_trace_cache_warnings"),
    *("enable_sanity_checks", "save_muon_momentum_buffer_in_memory", "zero_hpz_partition_size"),
}


def problem_with(engine: Any) -> str:
    """What CGX does not know, and the remedy. It is empty if there is nothing."""
    version = sys.modules["deepspeed"].__version__
    if ".".join(version.split(".")[:2]) not in _VERSIONS:
        known = f"{_VERSIONS[0]} to {_VERSIONS[-1]}"
        return f"does not know DeepSpeed {version}: install one from {known}, upgrade cgx_py"
    config = engine._config.zero_config
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        if name not in _OPTIONS and value != field.get_default(call_default_factory=True):
            is_zero_plus_plus = name.startswith("zero_quantized")
            return (
                f"does not work with DeepSpeed's zero_optimization.{field.alias or name}={value!r}"
                f"{', whose place it takes' * is_zero_plus_plus}: remove that from the config"
            )
    if engine.is_deepcompile_enabled():
        return "does not work with DeepSpeed's compile.deepcompile: remove that from the config"
    own, *bases = (each.__name__ for each in type(engine.optimizer).__mro__)
    if any(each in _ZERO_OPTIMIZERS for each in bases):
        return f"does not know DeepSpeed's {own}: remove the option that selects it"
    has_replicas = engine.mp_world_size > 1 or engine.pipeline_parallelism
    if has_replicas and not config.use_multi_rank_bucket_allreduce:
        return (
            "needs DeepSpeed's zero_optimization.use_multi_rank_bucket_allreduce beside model "
            "parallelism, to keep shared parameters identical: remove that from the config"
        )
    return ""
