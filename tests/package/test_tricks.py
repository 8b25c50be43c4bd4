"""Each patch, scan and private guard that horosign keeps gives a result that no public way does."""

import copy
import gc
import inspect
import operator
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import horosign as hs
from horosign import _torch
from support.jobs import run_script, with_torch


@pytest.mark.parametrize("ending", ["exit(3)", "raise SystemExit(3)"])
def test_a_failing_exit_waits_for_no_rank_though_no_hook_hears_of_it(ending):
    script = f"""
        import atexit, sys, time
        from sys import exit
        import horosign as hs

        hs.init()
        if hs.rank() == 0:
            time.sleep(600)
        heard = []
        sys.excepthook = lambda *error: heard.append(error)
        sys.exit = lambda code: heard.append(code) or exit(code)
        atexit.register(lambda: print(heard, sys.exc_info()[1], hasattr(sys, "last_value")))
        {ending}
    """
    job = run_script(script, 2, python=with_torch(), timeout=60)
    assert (job.returncode, job.stdout) == (3, "[1] [] None False\n"), job.stderr


class ToldOfAnOverflow(torch.optim.SGD):
    """Its own gradient is finite, and it tries to tell the scaler that another rank's is not."""

    _step_supports_amp_scaling = True

    def scale_after_a_step(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        scaler.scale(self.param_groups[0]["params"][0]).backward()
        scaler.step(self)
        scaler.update()
        return scaler.get_scale()


def test_only_the_scaler_from_the_stack_follows_another_ranks_overflow_without_a_warning():
    class ByStack(ToldOfAnOverflow):
        def step(self):
            with _torch.Scaling.of(self) as scaling:
                scaling.settle(True)

    class ByAttribute(ToldOfAnOverflow):
        def step(self):
            self.found_inf.fill_(1)

    class ByKeyword(ToldOfAnOverflow):
        def step(self, grad_scaler):
            grad_scaler.unscale_(self)

    weights = [torch.ones(1, requires_grad=True)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ByStack(weights).scale_after_a_step() == 4
        assert ByAttribute(weights).scale_after_a_step() == 8
    with pytest.warns(FutureWarning, match="stop passing itself"):
        ByKeyword(weights).scale_after_a_step()


def test_dynamos_guard_knows_tensors_without_reading_an_attribute_of_each():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    tensors, forms = [nn.Parameter(torch.ones(4, 4)) for _ in range(300)], _torch.Forms()
    forms.learn(tensors)
    with Reads() as guard:
        assert forms.knows(tensors)
    with Reads() as public:
        list(map(operator.attrgetter("dtype", "device", "shape"), tensors))
    assert (guard.count, public.count) == (0, 900)


def test_muon_tells_a_kernel_from_stacked_experts_though_the_parameters_are_alike():
    original, registered = nn.Conv1d(12, 4, 8), []
    hook = nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda *arguments: registered.append(arguments)):
        layer = copy.deepcopy(original)
    kernel, experts = layer.weight, nn.Parameter(layer.weight.detach().clone())
    assert registered == []
    assert type(kernel) is type(experts) and vars(kernel) == vars(experts)
    assert kernel.equal(experts) and kernel.stride() == experts.stride()
    assert hs.optim.Muon([kernel, experts], 0.01).param_groups[0]["stacked"] == [1]


def test_a_warning_points_at_the_users_call_though_no_one_stacklevel_does():
    def warn_twice():
        hs.optim.SignSGD([torch.ones(1)], lr=1)
        optimizer = hs.optim.SignSGD([torch.ones(1)], lr=0.001)
        optimizer.add_param_group({"params": [torch.ones(1)], "lr": 1})

    with pytest.warns(UserWarning, match="likely to wreck") as caught:
        warn_twice()
    assert [warning.filename for warning in caught] == [__file__] * 2
    with mock.patch("warnings.warn") as warn:
        warn_twice()
    assert len({call.kwargs["stacklevel"] for call in warn.call_args_list}) == 2


def test_a_back_end_alone_can_keep_out_neither_gloo_nor_pickles():
    script = """
        from unittest import mock
        import torch.distributed as dist
        import horosign as hs
        from horosign._backend import patches, starting
        from horosign._job import session

        class Code:
            def __reduce__(self):
                return print, ("ran",)

        def try_both():
            print(dist.get_backend(dist.new_group([0], backend="gloo")))
            try:
                dist.all_gather_object([None], Code())
            except ValueError:
                print("refused")

        hs.init()
        session.current().group.trusts_peers = False
        with mock.patch.object(starting, "patches"):
            starting.start()
        try_both()
        patches.choose_backends(starting._choose)
        patches.pack_objects_as_horosign()
        try_both()
    """
    job = run_script(script, None, python=with_torch(), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert job.stdout.split()[-4:] == ["gloo", "ran", "horosign", "refused"], job.stderr


def test_a_sharded_save_cannot_be_told_which_rank_coordinates_it():
    """The hosts' sharded checkpoints show the result, under `make test-oldest`."""
    assert not any("rank" in name for name in inspect.signature(dcp.save).parameters)


@pytest.mark.parametrize("case", ["an empty batch", "swapped parameters"])
def test_torch_runs_no_hook_for_these_passes(case):
    model, calls = torch.nn.Linear(2, 1), []
    model.weight.register_post_accumulate_grad_hook(calls.append)
    model(torch.ones(2)).backward()
    assert len(calls) == 1
    if case == "an empty batch":
        torch.zeros((), requires_grad=True).backward()
    else:
        torch.utils.swap_tensors(model.weight, torch.nn.Parameter(torch.ones(1, 2)))
        model(torch.ones(2)).backward()
    assert len(calls) == 1


def test_torch_runs_no_hook_between_backward_and_the_end_of_clipping():
    weight, seen = nn.Parameter(torch.ones(1)), []
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=2)
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(weight.grad.item()))
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    scaler.scale(weight * 8).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(weight, 1)
    scaler.step(optimizer)
    assert seen == [16, 1]


def accelerated(optimizer):
    accelerate = pytest.importorskip("accelerate")
    try:
        accelerate.Accelerator(cpu=True).prepare(optimizer).step()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def lit(optimizer):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return optimizer.param_groups[0]["params"][0].sum()

        def configure_optimizers(self):
            return optimizer

    # Or Lightning asks MPI, which pytest's own process does not start.
    alone = pytest.importorskip("lightning.fabric.plugins.environments").LightningEnvironment()
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True, plugins=[alone])
    trainer.fit(Module(), [0])


@pytest.mark.parametrize("framework", [accelerated, lit])
def test_a_stock_class_leaves_no_mark_on_the_optimizer_that_it_steps(framework):
    optimizer, seen = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), []
    optimizer.register_step_pre_hook(lambda own, *_: seen.append(set(vars(own))))
    optimizer.step()
    framework(optimizer)
    alone, under_framework = seen
    assert under_framework == alone


def test_a_parameter_does_not_know_the_module_whose_buffers_a_swarm_averages():
    norm = nn.BatchNorm1d(1)
    assert vars(norm.weight) == {} and norm not in gc.get_referents(norm.weight)


def test_ddp_leaves_no_mark_on_a_parameter(monkeypatch):
    weight = (model := torch.nn.Linear(1, 1)).weight

    def marks():
        return dict(vars(weight)), weight._backward_hooks, weight._post_accumulate_grad_hooks

    before, store = marks(), torch.distributed.HashStore()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        assert next(wrapper.parameters()) is weight and marks() == before
    finally:
        torch.distributed.destroy_process_group()
