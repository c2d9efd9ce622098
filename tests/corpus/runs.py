"""The runs that the corpus is made of: a name, and what `tfleak run` was given."""

import runpy
from dataclasses import dataclass, field

from simulated_gpu import FOR_A_POOL_OF_1_GIB
from support import ROOT

STEPS_WATCHED = runpy.run_path(str(ROOT / "benchmarks/forecast_errors.py"))["STEPS_WATCHED"]
_POOLED = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_ALLOCATOR_USE_BFC": "true"}
_GROWING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_LIBRARIES = "/usr/lib/x86_64-linux-gnu"


@dataclass(frozen=True)
class Run:
    words: str
    tensorflow: str | None = None  # an older version
    extras: bool = False  # it needs `.envs/extras`, which record.py describes
    attach: bool = False  # start the job alone, and watch it from outside
    inject: bool = False  # the same with --inject, once the job has printed its first line
    ranks: int | None = None  # run this many copies at once, as the workers of a TF_CONFIG
    verify: str = ""  # changes for `tfleak verify` to try afterwards
    environment: dict = field(default_factory=dict)
    gpu: dict | None = None  # a simulated one, by the arguments of simulated_gpu.environment


def _each(script, arguments, options="", prefix="", **more):
    return {
        prefix + argument: Run(f"{options} {script} {argument}", **more)
        for argument in arguments.split()
    }


def _scenarios(paths, options="", prefix="", **more):
    return {
        prefix + path.replace("/", "_"): Run(f"{options} scenarios/{path}.py", **more)
        for path in paths.split()
    }


RUNS = {
    "views_shuffled": Run("tests/jobs/pipeline_views.py shuffled --steps=10000"),
    "views_overridden": Run("tests/jobs/pipeline_views.py overridden --steps=10000"),
    "tf2.15_views_grouped": Run("tests/jobs/pipeline_views.py grouped --steps=1500", "2.15"),
    "tf2.15_views_small": Run("tests/jobs/pipeline_views.py small --steps=2000", "2.15"),
    **_each(
        "tests/repro/jobs/originals.py",
        "filtered_cache unfinished_cache cache_still_filling padded_prefetch buckets parallel_map"
        " sliced_volumes small_elements keras_arrays kept_slices growing_replay huge_batch",
    ),
    **_each(
        "tests/jobs/faults.py",
        "python_number few_shapes map_in_loop seeds open_tape models_kept layer variables strings"
        " deleted_dataset",
    ),
    **_each(
        "tests/jobs/faults.py",
        "function_in_loop generators callback models_dropped",
        prefix="tf2.15_",
        tensorflow="2.15",
    ),
    **_each(
        "tests/jobs/graph_faults.py", "assign session py_func", prefix="tf1.15_", tensorflow="1.15"
    ),
    **_scenarios(
        "reinit/rebuild reinit/placeholder feeding/constant", prefix="tf1.15_", tensorflow="1.15"
    ),
    **_scenarios(
        "reinit/rebuild reinit/eager records/shuffle_decoded keras_loop/reuse_model"
        " allocator/fragmented cache_prefetch/cache_after_repeat"
    ),
    **_each(
        "tests/jobs/shapes_of_growth.py",
        "training_first never_read loading_first last_quarter native_cache open_windows"
        " queue_beside_models shuffle_beside_a_leak unbatched large_batch large_element"
        " saved_models partial_runs"
        " anonymous_resources bucketed_traces",
    ),
    **_each(
        "tests/jobs/coincidences.py",
        "reloaded_tables saved_datasets new_lambdas exports_beside_a_queue"
        " staging_beside_predict retraced_library_function",
    ),
    **_each(
        "tests/jobs/native_owners.py",
        "open_figures images recent_images two_lists lambdas",
        prefix="owned_",
    ),
    **_each(
        "tests/jobs/stateful_ops.py",
        "table trimmed_table string_table queue single_queue tensor_arrays staging_area",
        prefix="stateful_",
    ),
    **_each(
        "tests/jobs/stateful_ops.py",
        "scalars numpy_scalars kept_constants",
        prefix="tf2.15_",
        tensorflow="2.15",
    ),
    "tf2.4_global_seed": Run("tests/jobs/faults.py global_seed", "2.4"),
    "tf2.15_compiled_in_loop": Run("tests/jobs/shapes_of_growth.py compiled_in_loop", "2.15"),
    **_each(
        "tests/jobs/known_causes.py", "xla xla_in_keras onednn tables vocabularies silu recompiled"
    ),
    **_each(
        "tests/jobs/known_causes.py", "own_gradient sequence", prefix="tf2.15_", tensorflow="2.15"
    ),
    **_each("tests/jobs/shapes_of_growth.py", "many_epochs short_epochs", "--max-steps 400"),
    **_each(
        "tests/jobs/keepers.py",
        "attribute exceptions views small_objects in_a_library native two_faults two_phases"
        " bounded_deque trimmed_by_a_sibling trimmed_by_a_counter nominal_limit"
        " one_helper_two_callers small_deque cycles pinned_once deleted_in_vain deleted_and_freed"
        " preallocated fills_once",
    ),
    **_each(
        "tests/jobs/without_tensorflow.py",
        "views stacked million_dicts mappings remapped mapped_ring mapped_file open_segments"
        " closed_segments arrow_tables arrow_pool freed_at_the_end larger_than_memory"
        " thousands_of_paths past_every_hook flat larger_each_time returned_unread",
        prefix="plain_",
    ),
    **_each(
        "tests/jobs/children.py",
        "fork spawn bounded replaced_every_epoch piling_up",
        prefix="workers_",
    ),
    **_each("tests/jobs/keepers.py", "attribute bounded_deque native", "--no-ledger", "no_ledger_"),
    "no_ledger_records": Run("--no-ledger tests/jobs/shapes_of_growth.py serialized_records"),
    "no_ledger_retracing": Run("--no-ledger tests/jobs/faults.py python_number"),
    "no_ledger_endless_cache": Run("--no-ledger tests/jobs/endless_cache.py"),
    "no_ledger_keras_fit": Run("--no-ledger tests/jobs/keras_fit.py"),
    "no_ledger_workers": Run("--no-ledger tests/jobs/children.py fork"),
    "keras_fit": Run("tests/jobs/keras_fit.py"),
    "leak_after_level": Run("tests/jobs/leak_after_level.py"),
    "kept_iterators": Run("tests/jobs/kept_iterators.py"),
    "read_buffers": Run("tests/jobs/read_buffers.py"),
    "notebook": Run("tests/jobs/last_value.ipynb"),
    "killed_while_hanging": Run("tests/jobs/dying.py hang"),
    "killed_while_filling": Run("--max-memory 1G tests/jobs/dying.py shuffle"),
    **_each("tests/jobs/too_large.py", "at_once late", "--max-memory 400M", "killed_"),
    "idle_pool": Run("tests/jobs/pool_after_peak.py", environment=_POOLED),
    "tcmalloc": Run(
        "tests/jobs/slack.py",
        environment={"LD_PRELOAD": f"{_LIBRARIES}/libtcmalloc_minimal.so.4"},
    ),
    "jemalloc": Run(
        "tests/jobs/slack.py", environment={"LD_PRELOAD": f"{_LIBRARIES}/libjemalloc.so.2"}
    ),
    **_each(
        "tests/jobs/on_a_gpu.py",
        "leak slices copied_back prefetched",
        prefix="simulated_gpu_",
        gpu={"mib": 4096},
    ),
    "simulated_gpu_large_card": Run("tests/jobs/on_a_gpu.py convolutions", gpu={}),
    "simulated_gpu_full": Run("tests/jobs/on_a_gpu.py full", gpu={"mib": FOR_A_POOL_OF_1_GIB}),
    "simulated_gpu_idle": Run(
        "tests/jobs/on_a_gpu.py idle", environment=_GROWING, gpu={"mib": 4096}
    ),
    "simulated_gpu_growing_slices": Run(
        "tests/jobs/on_a_gpu.py slices", environment=_GROWING, gpu={"mib": 4096}
    ),
    "simulated_gpu_mirrored": Run("tests/jobs/on_a_gpu.py mirrored", gpu={"cards": 2, "mib": 4096}),
    **_scenarios(
        "tensor_slices/arrays tensor_slices/delete_arrays tensor_slices/delete_all"
        " tensor_slices/pinned_to_cpu",
        prefix="simulated_gpu_",
        gpu={"mib": 4096},
    ),
    **_each(
        "tests/jobs/peaks.py",
        "fit traced_block resnet",
        prefix="simulated_gpu_",
        gpu={"mib": 8192},
    ),
    **_each(
        "tests/jobs/peaks.py",
        "huge_batch huge_compiled_batch long_sequences huge_table",
        prefix="simulated_gpu_",
        gpu={"mib": FOR_A_POOL_OF_1_GIB},
    ),
    **_each("tests/jobs/peaks.py", "captured captured_array"),
    **{
        f"forecast_{name}": Run(f"--max-steps {steps} benchmarks/forecasts/{name}.py")
        for name, steps in STEPS_WATCHED.items()
    },
    "forecast_predict_without_a_pool": Run(
        "--max-steps 50 benchmarks/forecasts/predicted_features.py",
        environment={"TF_ENABLE_ONEDNN_OPTS": "0"},
    ),
    "forecast_tf2.15_predict": Run(
        "--max-steps 50 benchmarks/forecasts/predicted_features.py", tensorflow="2.15"
    ),
    "attached": Run("tests/jobs/without_tensorflow.py slowly", attach=True),
    **_each("tests/jobs/long_lived.py", "leaking ring retracing", prefix="injected_", inject=True),
    **_each(
        "tests/jobs/healthy.py",
        "fit_with_checkpoints custom_loop batch_inference load_then_train padded_text"
        " augmented_images",
        prefix="healthy_",
    ),
    "tf2.15_healthy_fit_with_checkpoints": Run(
        "tests/jobs/healthy.py fit_with_checkpoints", tensorflow="2.15"
    ),
    "server_leaking": Run("tests/jobs/servers.py flask_with_health_checks"),
    "server_healthy": Run(
        "tests/jobs/servers.py flask_with_health_checks", environment={"FIXED": "1"}
    ),
    **_scenarios("serving/answer_log serving/bounded"),
    "optuna_keeps": Run("tests/jobs/searches.py optuna keeps 8", extras=True),
    "optuna_one_trial": Run("tests/jobs/searches.py optuna drops 1", extras=True),
    "optuna_clears": Run("tests/jobs/searches.py optuna clears 8", extras=True),
    "keras_tuner_keeps": Run("tests/jobs/searches.py keras_tuner keeps 8", extras=True),
    "keras_tuner_drops": Run("tests/jobs/searches.py keras_tuner drops 8", extras=True),
    "scipy_snapshots": Run("tests/jobs/searches.py scipy snapshots 8", extras=True),
    "jax_arrays_keeps": Run("tests/jobs/backends.py jax arrays keeps", extras=True),
    "jax_dataset": Run("tests/jobs/backends.py jax dataset", extras=True),
    "torch_generator": Run("tests/jobs/backends.py torch generator", extras=True),
    "torch_arrays": Run("tests/jobs/backends.py torch arrays", extras=True),
    "two_workers": Run("tests/jobs/two_workers.py", ranks=2),
    **_each("tests/jobs/without_tensorflow.py", "flat views", prefix="ranks_", ranks=2),
    "verified_shuffle": Run(
        "tests/jobs/stages_to_change.py", verify="shuffle@stages_to_change.py:6=20 gc"
    ),
    "verified_cycles": Run("tests/jobs/keepers.py cycles", verify="gc malloc-trim"),
    **_each(
        "tests/jobs/growth_that_ends.py",
        "ring shared_ring ring_beside_a_leak leak_in_a_thread leak_of_shared_mappings",
        prefix="attached_",
        attach=True,
    ),
    **_each(
        "tests/jobs/large_peaks.py",
        "masks unrolled distances ranking large_validation large_checkpoint",
        prefix="peak_",
    ),
    **_each(
        "tests/jobs/large_peaks.py",
        "backlog backlog_fixed taped_solver tensors_as_data eager_layers",
        prefix="peak_",
    ),
    **_each("tests/jobs/large_peaks.py", "histograms", prefix="peak_tf2.15_", tensorflow="2.15"),
    "injected_preallocated_ring": Run("tests/jobs/growth_that_ends.py ring", inject=True),
    "injected_ring_beside_a_leak": Run(
        "tests/jobs/growth_that_ends.py ring_beside_a_leak", inject=True
    ),
    **_each("tests/jobs/growth_that_ends.py", "recycled_loaders recycled_tasks", "--max-seconds 9"),
    **_each("tests/jobs/growth_that_ends.py", "cache_of_tiny_elements", "--max-steps 200"),
    **_each(
        "tests/jobs/patchable_objects.py",
        "slices exceptions cache history figures cycles",
        prefix="patchable_",
    ),
    **_each("tests/jobs/framework.py", "shuffled exported streamed", prefix="framework_"),
    **_each(
        "tests/jobs/framework.py", "prepared scheduled", prefix="framework_", tensorflow="2.15"
    ),
}
