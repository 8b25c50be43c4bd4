"""Hugging Face's `Trainer`, with horosign in the place of DDP."""

from __future__ import annotations

import functools
import os
import signal
from typing import Any

import torch
import transformers
import transformers.trainer
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from horosign import _log
from horosign._collectives.objects import allgather_plain
from horosign._frameworks import private, startup
from horosign._frameworks.accelerate.loaders import stream_of
from horosign._frameworks.accelerate.startup import require_supported
from horosign._frameworks.learner import take_options
from horosign._frameworks.saves.resume import resume_from_folder
from horosign._frameworks.trainer import saves
from horosign._frameworks.trainer.loss import LoggedLoss
from horosign._frameworks.trainer.optimizer import class_and_kwargs, require_no_other, split_muon
from horosign._frameworks.trainer.swarm import Flow
from horosign._job import queries
from horosign._swarm.participant import Participant
from horosign._torch import setting
from horosign._training.handle import Handle
from horosign.accelerate import Accelerator

__all__ = ["Trainer", "TrainerMixin"]

private.require("transformers")

_finish_stock_arguments = transformers.TrainingArguments.__post_init__


@functools.wraps(_finish_stock_arguments)
def _finish_arguments(args: Any) -> None:
    startup.show_job()
    _finish_stock_arguments(args)


# Arguments look for the job as they are made, long before a trainer is, and have no hook. They
# choose the device then, and TRL's GRPOConfig derives batch sizes from the number of ranks.
transformers.TrainingArguments.__post_init__ = _finish_arguments
# The shapes of a batch that rank 0 dispatches travel in the batch's own class, also with no secret.
torch.serialization.add_safe_globals([transformers.BatchEncoding, transformers.BatchFeature])


def _look_again(args: Any) -> None:
    """For arguments that were made before this module was imported, and have missed the job."""
    if args.world_size >= queries.size():
        return
    del args._setup_devices
    _ = args.device
    if type(args).__post_init__ is not _finish_arguments:
        _log.warn(
            f"this {type(args).__name__} was created before horosign.transformers was imported, so "
            "any value that it has derived from the number of ranks assumes a single rank; import "
            "horosign.transformers before creating it"
        )


class TrainerMixin:
    """For a subclass of `transformers.Trainer`, before which it must stand.

    >>> class Tuner(horosign.transformers.TrainerMixin, trl.SFTTrainer): ...
    >>> Tuner(model, args, train_dataset=dataset, schedule=hs.Local(16)).train()

    It takes `DistributedOptimizer`'s keywords too, and calls `hs.init()`. Where the arguments name
    AdamW, it makes a `SignAdamW`, except under `Local`, `Swarm` or an `op` that does not vote. With
    `muon=True` it makes a `SignMuon` or a `Muon` in the same way. It keeps any other optimizer.
    Raises `ValueError` for DeepSpeed and FSDP. docs/reference/frameworks.md has the rest.
    """

    accelerator: Accelerator
    args: Any
    state: Any
    control: Any
    callback_handler: Any
    model: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any
    current_flos: float
    _resumes_from: object = None
    _train_loss: float | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"list TrainerMixin first among the bases of {cls.__name__}")

    def __init__(self, *args: Any, muon: bool = False, **kwargs: Any) -> None:
        self._horosign_options, self._makes_muon = take_options(kwargs), muon
        startup.join()
        self._logged_loss = LoggedLoss()
        # A subclass reads them before Trainer does, as TRL to choose the model's device_map.
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                _look_again(given)
        super().__init__(*args, **kwargs)
        if muon:
            require_no_other(self)
        self._step_saved: int | None = None
        self._is_preempted = False
        self._jit_manager: Any = None
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback):
                # Its handler would have each rank save at a step of its own.
                self._jit_manager = callback.jit_manager
                signal.signal(signal.SIGTERM, self._note_signal)

    def _note_signal(self, number: int, _frame: object) -> None:
        self.accelerator._learner.note_signal(number)

    @property
    def _stock(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        plugins = {"deepspeed_plugin": args.deepspeed, "fsdp_plugin": args.fsdp}
        require_supported(plugins | {"parallelism_config": args.parallelism_config})
        _look_again(args)
        startup.require_same_job("Transformers", args.process_index, args.world_size)
        self._stock.create_accelerator_and_postprocess()
        self.accelerator = Accelerator._in_place_of(self.accelerator, self._horosign_options)
        self.accelerator._learner.clips = (args.max_grad_norm or 0) > 0
        self.gather_function = functools.partial(  # It was bound to the stock object.
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        chosen = class_and_kwargs(self, self._horosign_options, self._makes_muon)
        with setting(self, "optimizer_cls_and_kwargs", chosen):
            optimizer = self._stock.create_optimizer(*args, **kwargs)
        if is_new:
            split_muon(optimizer, self.model, self._resumes_from)
        return optimizer

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with setting(self.accelerator, "_holds_out"):
            return self._stock.get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with setting(self.accelerator, "_holds_out"):
            return self._stock.get_test_dataloader(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_site = self._swarm is not None
        if is_site and resume_from_checkpoint is True and not saves.has_any(self.args.output_dir):
            resume_from_checkpoint = None  # The run itself is in the store.
        resume_from_checkpoint = saves.find(self.args.output_dir, resume_from_checkpoint)
        self._step_saved, self._is_preempted = None, False
        if self._jit_manager is not None:  # The end of an earlier run has removed the handler.
            signal.signal(signal.SIGTERM, self._note_signal)
        self._resumes_from, self._logged_loss = resume_from_checkpoint, LoggedLoss(is_site)
        with self._logged_loss.watching(self):
            return self._stock.train(resume_from_checkpoint, *args, **kwargs)

    @property
    def _swarm(self) -> Participant | None:
        handle = Handle.of(self.optimizer)
        return handle.swarm if handle else self.accelerator._learner.swarm

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if (swarm := self._swarm) is None:
            return self._stock._inner_training_loop(batch_size, *args, **kwargs)
        # The site joins first, because the run decides the number of steps and where they begin.
        learner = self.accelerator._learner
        learner.add(self.model)
        self.create_optimizer()
        is_prepared = isinstance(self.optimizer, AcceleratedOptimizer)  # By an earlier train().
        self.optimizer = learner.wrap(self.optimizer.optimizer if is_prepared else self.optimizer)
        with (
            saves.folder_of_site(self.args.output_dir) as folder,
            private.overriding(self, _get_output_dir=lambda *_, **__: folder),
            Flow(self, swarm).in_charge(),
        ):
            if kwargs.get("resume_from_checkpoint") is None:
                kwargs["resume_from_checkpoint"] = saves.last_of_run(folder, self.optimizer)
            return self._stock._inner_training_loop(batch_size, *args, **kwargs)

    # These keep a step from waiting for other ranks' counts and metrics.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._gathering_alone():
            return self._stock.get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator._learner.sync.before_forward(lambda: self._switch_optimizer("train"))
        with self.accelerator._gathering_alone():
            return self._stock.training_step(*args, **kwargs)

    def _track_num_input_tokens(self, inputs: object) -> None:
        with self.accelerator._gathering_alone():
            self._stock._track_num_input_tokens(inputs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._is_preempted:  # A kill must not find the checkpoint half rewritten.
            self.control.should_save = False
        with (
            # No argument keeps a log from waiting here for every rank's loss.
            setting(transformers.trainer, "nested_gather", lambda loss, *_: loss),
            self._logged_loss.holding_back(self),
        ):
            self._stock._maybe_log_save_evaluate(*args, **kwargs)
        self._stop_if_preempted()

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos * queries.size()
        self.current_flos = 0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs and self._train_loss is not None:
            logs["train_loss"] = self._train_loss  # In place, since train() returns these.
        if "loss" in logs or "train_loss" in logs:
            logs = logs | self.accelerator._learner.metrics()
        self._stock.log(logs, *args, **kwargs)

    # These are called on every rank, and want identical replicas.

    def _stop_if_preempted(self) -> None:
        if self._jit_manager is None or self._is_preempted:
            return
        if self.accelerator._learner.sync.signals():
            if self._step_saved != self.state.global_step:
                self._save_for_preemption()
            self._is_preempted = self.control.should_training_stop = True

    def _save_for_preemption(self) -> None:
        """Transformers' marker of an incomplete checkpoint is not needed, as none is ever seen."""
        self._save_checkpoint(self.model, trial=None)
        # A launcher may kill all ranks once the first has exited.
        self.accelerator.wait_for_everyone()

    def _switch_optimizer(self, mode: str) -> None:
        """A schedule-free optimizer puts other weights into the model for each mode."""
        if callable(switch := getattr(self.optimizer, mode, None)):
            switch()

    def _synchronize(self, name: str) -> None:
        self.accelerator._learner.sync.synchronize(name)
        self._logged_loss.deliver(self)
        self.store_flos()
        # Each rank has counted its own for all, so their mean is the true sum.
        state = self.state
        tokens, flos = zip(
            *allgather_plain((state.num_input_tokens_seen, state.total_flos), "the tokens seen"),
            strict=True,
        )
        state.num_input_tokens_seen = sum(tokens) // len(tokens)
        state.total_flos = sum(flos) / len(flos)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._switch_optimizer("eval")
        self._synchronize("an evaluation")
        output = self._stock.evaluation_loop(dataloader, *args, **kwargs)
        stream = stream_of(dataloader)
        return output if stream is None else output._replace(num_samples=stream.samples)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator._learner.sync.leave_swarms()
        self._synchronize("the end of training")
        self._stop_if_preempted()
        with setting(self, "_train_loss", self._logged_loss.finish(self)):
            result = self._stock._finalize_training(*args, **kwargs)
        result = result._replace(training_loss=result.metrics["train_loss"])
        if self.args.load_best_model_at_end:  # A host that has lost the best model only warns.
            self.accelerator._learner.broadcast(self.model)
        # A callback may have put in an average of its rank's own.
        self.accelerator._learner.sync.synchronize("the end of train()", is_strict=False)
        return result

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator._learner.sync.flush_if_outstanding("a save of the model")
        self._stock.save_model(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        self._synchronize("a checkpoint")
        stock = functools.partial(self._stock._save_checkpoint, model, trial, *args, **kwargs)
        saves.save(self, trial, stock)
        self._step_saved = self.state.global_step

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # Accelerate calls a rank's device "cpu:0", which older torches cannot load to.
        device = torch.device("cpu") if self.args.device.type == "cpu" else self.args.device

        def load_stock() -> None:
            with setting(self.args, "_setup_devices", device):
                self._stock._load_optimizer_and_scheduler(checkpoint)

        if checkpoint is None:
            load_stock()
        else:
            resume_from_folder(self.accelerator._learner, checkpoint, load_stock)
            if (best := saves.best_of(checkpoint)) and os.path.isdir(best):
                self.state.best_model_checkpoint = best  # The state may name another host's folder.


class Trainer(TrainerMixin, transformers.Trainer):
    """In place of `transformers.Trainer`; see `TrainerMixin`.

    >>> horosign.transformers.Trainer(model, args, train_dataset=dataset).train()
    """
