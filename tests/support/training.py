"""An optimizer under test beside its reference, and the models and gradients to feed it."""

import contextlib
import copy
import itertools
import warnings

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference
from support.reference import array, same_bits

SIGN_OPTIMIZERS = ("SignSGD", "Signum", "Lion", "SignAdamW")
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
VOTING = [("SignAdamW", None), ("SGD", hs.MajorityVote)]
AVERAGING = [("SignAdamW", hs.Average), ("SGD", None)]

voting = pytest.mark.parametrize("mode", VOTING, ids=["sign", "sgd"])
every_mode = pytest.mark.parametrize(
    "mode", VOTING + AVERAGING, ids=["sign-votes", "sgd-votes", "sign-averages", "sgd-averages"]
)


def seeded(*seed):
    # NumPy promises that this generator's numbers never change.
    return np.random.RandomState(list(seed))


def normal(shape, *seed, device="cpu", dtype=torch.float32):
    return torch.tensor(seeded(*seed).standard_normal(shape)).to(device, dtype)


def weights(device, shapes=((5, 27), (70,), (3,)), dtype=torch.float32):
    """A model that is nothing but parameters, the same on every rank."""
    return torch.nn.ParameterList(
        normal(shape, 7, n, device=device, dtype=dtype) for n, shape in enumerate(shapes)
    )


def network(device, widths=(6, 16, 16, 3), seed=0):
    layers = []
    for n, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
        for parameter in layers[-2].parameters():
            parameter.data = normal(parameter.shape, seed, n) / 3
    return torch.nn.Sequential(*layers[:-1]).to(device)


def batch(device, *seed, width=6):
    """This rank's own inputs."""
    return normal((8, width), hs.rank(), *seed, device=device)


def fit(device, *seed):
    """A pass of `network` over this rank's batch."""
    return lambda model: model(batch(device, *seed)).square().mean().backward()


def whole_numbers(parameter, *seed):
    """Gradients whose sums, and means over up to 5 ranks, are exact in any order."""
    values = 60.0 * seeded(*seed).randint(-2, 3, tuple(parameter.shape))
    return torch.tensor(values).to(parameter)


def awkward(parameter, *seed):
    """Gradients with zeros of both signs and denormals, and some that are 0 on every rank."""
    shape, random = tuple(parameter.shape), seeded(*seed)
    denormal = torch.finfo(parameter.dtype).tiny / 4
    special = random.choice([0.0, -0.0, denormal, -denormal, 1.0, -1.0], shape)
    values = np.where(random.random_sample(shape) < 0.4, special, random.standard_normal(shape))
    return torch.tensor(np.where(seeded(1).random_sample(shape) < 0.1, 0, values)).to(parameter)


def push(*seed, make=whole_numbers, only=None, rank=None):
    """A pass that gives this rank's own gradients to the parameters numbered `only`, or to all."""

    def run(model):
        pairs = [
            (parameter, make(parameter, hs.rank() if rank is None else rank, n, *seed))
            for n, parameter in enumerate(model.parameters())
            if parameter.requires_grad and (only is None or n in only)
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))

    return run


def in_turn(*runs):
    return lambda model: [run(model) for run in runs]


def build(name, parameters, lr=2**-7, **options):
    if name in hs.optim.__all__:
        return getattr(hs.optim, name)(parameters, lr=lr, **options)
    usual = {"momentum": 0.5} if name == "SGD" else {}
    return getattr(torch.optim, name)(parameters, lr=lr, **(usual | options))


def snapshot(model, optimizer):
    """Weights and state, as one dict of arrays."""
    values = {f"weight {n}": p for n, p in enumerate(model.parameters())}
    for n, state in optimizer.state_dict()["state"].items():
        values |= {f"{key} {n}": value for key, value in state.items()}
    return {k: array(v) if torch.is_tensor(v) else np.array(v) for k, v in values.items()}


def assert_same(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not same_bits(first[key], second[key])] == []


@contextlib.contextmanager
def warns(*phrases, times=1, rank=0):
    """That rank, and no other, warns so often with all of `phrases`."""
    expected = times if hs.rank() == rank else 0  # The block may shut horosign down.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(warning.message) for warning in caught]
    found = [text for text in texts if all(phrase in text for phrase in phrases)]
    assert len(found) == expected, texts


def payload_bytes():
    stats = hs.comm_stats()
    return stats.bytes_sent - stats.control_bytes_sent


class _TorchTraining:
    """As reference.Training, for a torch optimizer that is given the mean or the verdict."""

    def __init__(self, name, parameter, abstain, votes):
        self.tensor = parameter.detach().clone()
        self.optimizer = build(name, [self.tensor])
        self.abstain, self.votes, self.commits = abstain, votes, 0

    @property
    def weight(self):
        return array(self.tensor)

    @weight.setter
    def weight(self, values):
        self.tensor.copy_(torch.from_numpy(values))

    def step(self, gradients):
        if all(g is None for g in gradients):
            return
        gradients = [np.zeros_like(self.weight) if g is None else g for g in gradients]
        result = (
            reference.vote(gradients, self.abstain, self.commits) if self.votes else gradients[0]
        )
        self.tensor.grad = torch.empty_like(self.tensor).copy_(torch.tensor(result))
        self.optimizer.step()
        self.commits += 1


class Rig:
    """`optimizer` trains `model`, and `check` compares each step with the reference's bits."""

    def __init__(self, model, mode, *, groups_of=None, options=None, before=None, **wrapping):
        self.model, (self.name, op) = model, mode
        inner = build(self.name, groups_of or model.parameters(), **(options or {}))
        self.made_before = before and before(inner)
        self.optimizer = hs.DistributedOptimizer(inner, model.named_parameters(), op=op, **wrapping)
        self.votes = op == hs.MajorityVote or (op is None and self.name in SIGN_OPTIMIZERS)
        self.abstain = wrapping.get("abstain", False)
        self.members = self.optimizer.process_set
        self.references = {}
        for parameter in model.parameters() if self.members.included() else ():
            self.references[parameter] = self._reference(parameter)

    def _reference(self, parameter):
        if self.name not in SIGN_OPTIMIZERS:
            return _TorchTraining(self.name, parameter, self.abstain, self.votes)
        ranks = self.members.size() if self.votes else 1
        return reference.Training(
            self.name, array(parameter), ranks, 0, dtype=parameter.dtype, abstain=self.abstain
        )

    def local(self, run):
        """The gradients that `run` gives a copy of the model which no optimizer knows of."""
        twin = copy.deepcopy(self.model)
        twin.zero_grad()
        run(twin)
        return [None if p.grad is None else array(p.grad.to_dense()) for p in twin.parameters()]

    def step(self, run, **checking):
        local = self.local(run)
        self.optimizer.zero_grad()
        run(self.model)
        self.optimizer.step()
        return self.check(local, **checking)

    def _reduced(self, parameter, gradients):
        if all(g is None for g in gradients):
            return None
        zeros = np.zeros_like(array(parameter))
        sources = [zeros if g is None else g for g in gradients]
        divisor = len(sources) if self.optimizer.op == hs.Average else 1
        op = {hs.Min: "min", hs.Max: "max", hs.Product: "product"}.get(self.optimizer.op, "sum")
        return reference.reduce(sources, op, divisor=divisor, dtype=parameter.dtype)

    def check(self, local, after_reducing=None):
        """Step the reference on every rank's `local` gradients, and return those by parameter."""
        parameters = list(self.model.parameters())
        everyones = hs.allgather_object(local, process_set=self.members)
        inputs = by_parameter = list(zip(*everyones, strict=True))
        if not self.votes:
            reduced = list(map(self._reduced, parameters, by_parameter))
            inputs = [[g] for g in (after_reducing(reduced) if after_reducing else reduced)]
        groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        for parameter, gradients in zip(parameters, inputs, strict=True):
            if parameter in groups:
                expected = self.references[parameter]
                options = {k: v for k, v in groups[parameter].items() if k != "params"}
                if isinstance(expected, _TorchTraining):
                    expected.optimizer.param_groups[0].update(options)
                else:
                    vars(expected).update(options)
                expected.step(gradients)
        self.compare()
        return by_parameter

    def compare(self):
        for name, parameter in self.model.named_parameters():
            expected, state = self.references[parameter], self.optimizer.state.get(parameter)
            assert same_bits(array(parameter), expected.weight), name
            if self.name in SIGN_OPTIMIZERS and state:
                assert state["step"] == expected.commits, name
                own = expected.states[self.members.rank() if self.votes else 0]
                for key, values in zip(self.optimizer.state_names, own, strict=True):
                    assert same_bits(array(state[key]), values), f"{key} of {name}"

    def weights_were_set(self):
        for parameter, expected in self.references.items():
            expected.weight = array(parameter)

    def restart_carries(self):
        for expected in self.references.values():
            if isinstance(expected, reference.Training):
                expected.carry = np.zeros_like(expected.carry)


def assert_goes_on(rig):
    """Its steps match the reference's, which also shows that the shared carry is as it was."""
    rig.compare()
    for step in range(2):
        rig.step(push(step))
