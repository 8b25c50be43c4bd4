"""Why _training/backward.py wraps a function of torch's, and mistakes.py reads the stack.

If one of these fails, the library has gained a better way. The results themselves are tested in
test_empty_passes.py and in the frameworks' test of a stock class.
"""

import pytest
import torch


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
