"""What a host's ranks make of empty batches, swapped parameters and stacked experts."""

import torch

import horosign as hs
from support.hosted import Weights, gradients, on_hosts, ranks_by_host, sharded, train, whole, wrap


@on_hosts((2, 2))
def test_a_hosts_mean_is_there_after_an_empty_batch_or_a_swap(layout):
    model = Weights([(5, 27)])
    optimizer, (weight,) = wrap(model, "SignAdamW"), model.parameters()
    mates = ranks_by_host()[hs.cross_rank()]
    torch.__future__.set_swap_module_params_on_conversion(True)
    for step in range(3):
        optimizer.zero_grad()
        model.load_state_dict({key: own.clone() for key, own in model.state_dict().items()})
        is_empty = step != 1 and hs.local_rank() == 1
        own = gradients(model, step)
        (torch.zeros((), requires_grad=True) if is_empty else model(own)).backward()
        (mean,) = gradients(model, step, mates if step == 1 else mates[:1])
        assert torch.equal(weight.grad, mean if step == 1 else mean / 2)
        optimizer.step()


@on_hosts((2, 2))
def test_stacked_experts_move_as_they_would_apart_whether_split_or_sharded(layout):
    for name in ("Muon", "SignMuon"):
        stacks = [Weights([(3, 12, 8)], torch.float64) for _ in range(2)]
        apart = Weights([(12, 8)] * 3, torch.float64)
        for expert, start in zip(apart.parameters(), whole(stacks[0])[0], strict=True):
            expert.data.copy_(start)
        optimizer = wrap(apart, name)
        for step in range(3):
            optimizer.zero_grad()
            apart(gradients(stacks[0], step)[0]).backward()
            optimizer.step()
        for model in (stacks[0], sharded(stacks[1])):
            train(model, wrap(model, name), range(3))
            torch.testing.assert_close(whole(model)[0], torch.stack(whole(apart)))
