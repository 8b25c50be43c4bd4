"""Each private name of torch that horosign/_torch.py leans on still does what it needs."""

import types
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from horosign import _torch


def test_clipping_raises_the_version_and_an_edit_through_data_does_not():
    parameter = torch.ones(3, requires_grad=True)
    parameter.grad = torch.ones(3)
    before = _torch.version(parameter.grad)
    parameter.grad.data.mul_(2)
    assert _torch.version(parameter.grad) == before
    torch.nn.utils.clip_grad_norm_(parameter, 0.1)
    assert _torch.version(parameter.grad) > before


def test_mark_changed_raises_the_version_and_passes_over_inference_tensors():
    with torch.inference_mode():
        inference = torch.ones(1)
    tensor = torch.ones(1)
    _torch.mark_changed([inference, tensor])
    assert _torch.version(tensor) == 1


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_shows_its_values_and_takes_another_number_of_them(layout):
    target = torch.nn.Parameter(torch.ones(2, 2).to_sparse(layout=layout), requires_grad=False)
    _torch.replace_sparse(target, (torch.eye(2) * 3).to_sparse(layout=layout))
    assert _torch.inner_tensors(target)[-1].tolist() == [3, 3]
    assert target.to_dense().tolist() == [[3, 0], [0, 3]]


def test_bfloat16_is_multiplied_where_the_processor_has_the_instructions():
    has_them = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    assert _torch.multiplies_bfloat16(torch.device("cpu")) is has_them


def test_each_backward_has_an_id_of_its_own():
    parameters, ids = [torch.ones(1, requires_grad=True) for _ in range(2)], []
    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(lambda _: ids.append(_torch.backward_id()))
    for _ in range(2):
        sum(parameters).backward()
    assert ids[0] == ids[1] != ids[2] == ids[3] and _torch.backward_id() not in ids


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_after_backward_waits_for_the_outermost_one(depth):
    first, last = (torch.ones(1, requires_grad=True) for _ in range(2))
    seen = []
    last.register_post_accumulate_grad_hook(
        lambda _: _torch.after_backward(lambda: seen.append(first.grad is not None))
    )

    def nested(x, depth):
        return checkpoint(nested, x, depth - 1, use_reentrant=True) if depth else x * last

    nested(first * 2, depth).backward()
    assert seen == [True]


def test_never_compiled_keeps_the_compiler_out():
    @_torch.never_compiled
    def inner():
        return torch.compiler.is_dynamo_compiling()

    @torch.compile(backend="eager")
    def outer(x):
        return x + 1, torch.compiler.is_dynamo_compiling(), inner()

    assert outer(torch.ones(1))[1:] == (True, False)


def test_copy_all_converts_dtypes_and_layouts():
    sources = [torch.arange(6.0).view(2, 3).t(), torch.ones(2)]
    targets = [torch.empty(3, 2, dtype=torch.float16), torch.empty(2, dtype=torch.float16)]
    _torch.copy_all(targets, sources)
    _torch.copy_all([], [])
    assert [target.tolist() for target in targets] == [source.tolist() for source in sources]


@pytest.mark.parametrize("is_noted", [True, False])
def test_note_step_keeps_a_scheduler_from_warning(is_noted):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if is_noted:
        _torch.note_step(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert len(caught) == (not is_noted)


def test_is_sharded_knows_the_marks_of_dtensor_and_fsdp():
    from torch.distributed._tensor import DTensor
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
    from torch.distributed.fsdp._flat_param import FlatParameter

    parameter = torch.nn.Parameter(torch.ones(1))
    assert not _torch.is_sharded(parameter)
    _set_fsdp_flattened(parameter)
    assert _torch.is_sharded(parameter)
    assert _torch.is_sharded(FlatParameter(torch.ones(1)))
    assert isinstance(DTensor.device_mesh, property)
    assert _torch.is_sharded(types.SimpleNamespace(device_mesh=object()))


class Probe(torch.optim.SGD):
    _step_supports_amp_scaling = True

    def __init__(self, parameter, verdict):
        super().__init__([parameter], lr=1)
        self.verdict, self.found = verdict, None

    def step(self):
        with _torch.Scaling.of(self) as scaling:
            if scaling is not None:
                scaling.unscale()
                self.found = scaling.overflowed()
                scaling.settle(self.verdict)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("factor", "verdict"), [(1, False), (1, True), (torch.inf, True)])
def test_scaling_unscales_once_reads_the_overflow_and_sets_it(unscales, factor, verdict):
    parameter = torch.ones(1, requires_grad=True)
    optimizer, scaler = Probe(parameter, verdict), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer.step()
    assert optimizer.found is None
    scaler.scale(parameter * factor).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert parameter.grad.item() == factor and optimizer.found == (factor != 1)
    assert scaler.get_scale() == (4 if verdict else 8)


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.double,
        torch.Tensor.t,
        torch.Tensor.flatten,
        torch.Tensor.to_sparse,
        torch.Tensor._neg_view,
        lambda tensor: tensor[:2],
        lambda tensor: tensor.to("meta"),
        lambda _: None,
    ],
)
def test_forms_know_only_tensors_that_a_kernel_would_walk_alike(change):
    forms, tensors = _torch.Forms(), [torch.ones(2), torch.ones(3, 3)]
    assert not forms.knows(tensors)
    forms.learn(tensors)
    assert forms.knows([torch.zeros(2), torch.zeros(3, 3)])
    assert not forms.knows(tensors[:1])
    assert not forms.knows([tensors[0], change(tensors[1])])
