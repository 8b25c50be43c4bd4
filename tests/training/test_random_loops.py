"""Random training loops on two ranks, beside one process that sees both ranks' data.

SEED picks other loops, and LOOPS more of them.
"""

import os
import random

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference
from support.reference import array, same_bits
from support.training import build, weights, whole_numbers

pytestmark = pytest.mark.ranks

SHAPES = [(2, 3, 2, 4), (70,), (3,), (5, 13)]
LOOPS, SEED, ACTIONS = int(os.getenv("LOOPS", 12)), int(os.getenv("SEED", 0)), 60


class Loop:
    """Each action is done to this rank's model, and to a plain twin for each of the two ranks."""

    def __init__(self, name, seed, device):
        self.name, self.random = name, random.Random(seed)
        self.averages = name == "SGD"
        self.model, *self.twins = (weights(device, SHAPES) for _ in range(3))
        self.everyone = [(hs.rank(), self.model), *enumerate(self.twins)]
        self.retired, self.held = [], [0, 1]
        self.take_over()

    def take_over(self):
        """A new optimizer, while something still holds the old one."""
        options = {"groups": self.random.choice([None, 3])}
        options["backward_passes_per_step"] = self.random.choice([1, 1, 2])
        inner = build(self.name, [{"params": [self.model[n]]} for n in self.held])
        self.optimizer = hs.DistributedOptimizer(inner, **options)
        self.retired.append(self.optimizer)
        self.alone = build("SGD", [{"params": [self.twins[0][n]]} for n in self.held])
        self.votes = {}

    def gradients(self, share=0.7):
        """For some parameters, on some ranks: (rank's parameter, its values)."""
        seed = self.random.randrange(10**6)
        chosen = [[self.random.random() < share for _ in SHAPES] for _ in range(2)]
        for rank, model in self.everyone:
            own = [(n, p) for n, p in enumerate(model) if chosen[rank][n] and p.requires_grad]
            yield model, [(p, whole_numbers(p, rank, n, seed)) for n, p in own]

    def run_backward(self, share):
        for _, pairs in self.gradients(share):
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))

    def backward(self):
        self.run_backward(0.7)
        self.settle()

    def backward_without_sync(self):
        with self.optimizer.no_sync():
            self.backward()

    def settle(self):
        """Ranks may differ in their passes, so none may go on before the rounds are over."""
        if self.averages:
            self.optimizer.synchronize()
            self.average_twins()

    def average_twins(self):
        for first, second in ([twin[n] for twin in self.twins] for n in self.held):
            if own := [p.grad for p in (first, second) if p.grad is not None]:
                first.grad = sum(own) / 2
                second.grad = first.grad.clone()

    def assign(self):
        for _, pairs in self.gradients(0.4):
            for parameter, values in pairs:
                parameter.grad = values

    def edit_in_place(self):
        edit = self.random.choice([torch.Tensor.add_, torch.Tensor.copy_])
        for _, pairs in self.gradients(0.4):
            for parameter, values in pairs:
                if parameter.grad is not None:
                    edit(parameter.grad, values)

    def clip(self):
        self.settle()
        for _, model in self.everyone:
            if held := [model[n] for n in self.held if model[n].grad is not None]:
                torch.nn.utils.clip_grad_value_(held, 64)

    def zero_grad(self):
        to_none, by_model = (self.random.random() < 0.6 for _ in range(2))
        (self.model if by_model else self.optimizer).zero_grad(set_to_none=to_none)
        for twin in self.twins:
            held = twin if by_model else torch.nn.ParameterList(twin[n] for n in self.held)
            held.zero_grad(set_to_none=to_none)

    def freeze_or_thaw(self):
        number = self.random.randrange(len(SHAPES))
        for _, model in self.everyone:
            model[number].requires_grad_(not model[number].requires_grad)

    def add_or_remove_a_group(self):
        number = self.random.randrange(len(SHAPES))
        if number not in self.held:
            self.held.append(number)
            self.optimizer.add_param_group({"params": [self.model[number]]})
            self.alone.add_param_group({"params": [self.twins[0][number]]})
        elif len(self.held) > 1:
            place = self.held.index(number)
            del self.held[place], self.optimizer.param_groups[place], self.alone.param_groups[place]

    def convert(self):
        layout = self.random.choice([torch.channels_last, torch.contiguous_format])
        dtype = self.random.choice([torch.float32, torch.float64][: 1 + self.averages])
        for _, model in self.everyone:
            model.double().to(dtype, memory_format=layout)

    def reload(self):
        torch.__future__.set_swap_module_params_on_conversion(swaps := self.random.random() < 0.5)
        try:
            for _, model in self.everyone:
                model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()})
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        if swaps:  # That has dropped the gradients, and the hooks with them.
            self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()
        if self.averages:
            self.average_twins()
            self.alone.step()
        for n in self.held if not self.averages else ():
            weight, gradients = self.twins[0][n], [twin[n].grad for twin in self.twins]
            if n not in self.votes:
                self.votes[n] = reference.Training(self.name, array(weight), 2, 0)
                vars(self.votes[n]).update(self.optimizer.defaults)
            self.votes[n].step([None if g is None else array(g) for g in gradients])
            weight.data.copy_(torch.from_numpy(np.asarray(self.votes[n].weight)))
        for own, expected in zip(self.model, self.twins[0], strict=True):
            assert same_bits(array(own), array(expected))

    def uneven_backward_and_step(self):
        self.run_backward(0.7)
        self.step()

    def backward_and_step(self):
        """With another action between them, and no synchronize() before that."""
        self.run_backward(1)
        is_reached = any(self.model[n].requires_grad for n in self.held)
        if self.averages and is_reached and self.optimizer.backward_passes_per_step == 1:
            self.average_twins()
        edits = [self.assign, self.edit_in_place, self.zero_grad, self.add_or_remove_a_group]
        (edit := self.random.choice([*edits, self.freeze_or_thaw, self.reload, self.convert]))()
        if edit == self.edit_in_place and self.optimizer.backward_passes_per_step > 1:
            self.settle()  # It says that the edit is meant for each rank's own gradient.
        self.step()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:optimizer.step.. called without")
@pytest.mark.parametrize("loop", range(LOOPS))
@pytest.mark.parametrize("name", ["SGD", "Signum", "SignAdamW"])
def test_any_loop_equals_one_process_that_sees_all_the_data(name, loop, device):
    run = Loop(name, f"{SEED} {loop}", device)
    actions = [run.backward, run.step, run.uneven_backward_and_step] * 2
    actions += [run.backward_and_step, run.zero_grad] * 4
    actions += [run.backward_without_sync, run.assign, run.edit_in_place, run.clip, run.take_over]
    actions += [run.freeze_or_thaw, run.add_or_remove_a_group, run.convert, run.reload]
    for action in run.random.choices(actions, k=ACTIONS):
        print(action.__name__)
        action()
    run.step()
