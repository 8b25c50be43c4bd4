"""Every private name of a framework that horosign uses, for want of a public hook.

An override of a method that has been renamed would simply never run, so each is looked for when an
integration is imported. tests/frameworks shows that each still has its effect.
"""

import contextlib
import pkgutil
from collections.abc import Iterator
from importlib.metadata import version

_CHECKPOINTS = "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector"
_SIGNALS = "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector"
_RESULTS = "lightning.pytorch.trainer.connectors.logger_connector.result:_ResultCollection"
NAMES = {
    "accelerate": [
        "accelerate:PartialState._shared_state",
        "accelerate.checkpointing:load",
        "accelerate.data_loader:DataLoaderAdapter._update_state_dict",
        "accelerate.data_loader:DataLoaderDispatcher._fetch_batches",
        "accelerate.data_loader:DataLoaderStateMixin.begin",
    ],
    "transformers": [
        "transformers.trainer:nested_gather",
        "transformers:PreTrainedModel.should_save_on_this_rank",
        "transformers:TrainingArguments.__post_init__",
        "transformers:TrainingArguments._setup_devices",
        "transformers:Trainer._finalize_training",
        "transformers:Trainer._get_output_dir",
        "transformers:Trainer._init_training_state",
        "transformers:Trainer._inner_training_loop",
        "transformers:Trainer._load_optimizer_and_scheduler",
        "transformers:Trainer._maybe_log_save_evaluate",
        "transformers:Trainer._push_from_checkpoint",
        "transformers:Trainer._save_checkpoint",
        "transformers:Trainer._track_num_input_tokens",
    ],
    "lightning": [
        "lightning.pytorch.callbacks:ModelCheckpoint._link_checkpoint",
        "lightning.pytorch.callbacks:WeightAveraging._swap_models",
        "lightning.pytorch.loops:_EvaluationLoop._evaluation_step",
        "lightning.pytorch.loops:_EvaluationLoop._is_sequential",
        "lightning.pytorch.loops:_EvaluationLoop._store_dataloader_outputs",
        "lightning.pytorch.loops:_EvaluationLoop.on_run_end",
        "lightning.pytorch.loops:_EvaluationLoop.on_run_start",
        "lightning.pytorch.loops:_FitLoop.on_advance_end",
        "lightning.pytorch.loops:_PredictionLoop.on_run_start",
        "lightning.pytorch.loops:_TrainingEpochLoop._broadcast_sigterm_tensor",
        "lightning.pytorch.loops:_TrainingEpochLoop._should_accumulate",
        "lightning.pytorch.loops:_TrainingEpochLoop.on_advance_end",
        "lightning.pytorch.strategies:DDPStrategy._setup_model",
        "lightning.pytorch.trainer.connectors.data_connector:_DataConnector._prepare_dataloader",
        "lightning.pytorch.trainer.connectors.data_connector:_DataConnector._resolve_sampler",
        f"{_CHECKPOINTS}.resume_start",
        f"{_RESULTS}.update_metrics",
        f"{_RESULTS}.valid_items",
        f"{_SIGNALS}._sigterm_notifier_fn",
        f"{_SIGNALS}._slurm_sigusr_handler_fn",
    ],
}


def require(framework: str) -> None:
    for name in NAMES[framework]:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            raise ImportError(
                f"{framework} {version(framework)} has no {name}, which horosign needs; run "
                f"`pip install --upgrade 'horosign[{framework}]'` for a version that has"
            ) from error


@contextlib.contextmanager
def overriding(thing: object, **methods: object) -> Iterator[None]:
    """On the one object, and so ahead of the methods of any subclass."""
    own = vars(thing)
    before = {name: own[name] for name in methods.keys() & own.keys()}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)
