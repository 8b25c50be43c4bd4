"""Five ranks become two: rank 0 is killed, rank 2 dies during that recovery, and rank 3 raises."""

import torch
from stage import RANK, error_of, note, strike

import horosign as hs
from horosign._job import lifecycle

SAMPLES, BATCH = 101, 2

sets = [hs.ProcessSet([0, 1, 4]), hs.ProcessSet([2, 4]), hs.ProcessSet([0])]
hs.init(process_sets=sets)
if RANK == 2:
    lifecycle.open_session = lambda *_: strike("killed")

torch.manual_seed(RANK)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
voting = hs.DistributedOptimizer(hs.optim.SignAdamW(model[0].parameters(), lr=0.01))
averaging = hs.DistributedOptimizer(torch.optim.SGD(model[1].parameters(), 0.01, momentum=0.9))
sampler = hs.elastic.ElasticSampler(range(SAMPLES))
state = hs.elastic.TorchState(model, voting, averaging=averaging, sampler=sampler, seen=[])
sizes, steps = [], []
state.register_reset_callbacks([lambda: sizes.append(hs.size())])


@hs.elastic.run
def train(state):
    for index, batch in enumerate(torch.utils.data.BatchSampler(sampler, BATCH, drop_last=False)):
        steps.append(index)
        if (RANK, hs.size(), index) == (3, 3, 3):
            strike("raises")
        model(torch.randn(len(batch), 4)).square().mean().backward()
        if (RANK, index) == (0, 3):
            strike("killed")
        for optimizer in (voting, averaging):
            optimizer.step()
            optimizer.zero_grad()
        state.seen += hs.allgather(torch.tensor(batch)).tolist()
        sampler.record_batch(index, BATCH)
        if index % 2:
            state.commit()


train(state)
note("trained", {"rank": hs.rank(), "sizes": sizes, "steps": len(steps), "seen": state.seen})
note("weights", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
note("sets", [[process_set.process_set_id, process_set.ranks] for process_set in sets])
note("sum", hs.allreduce(torch.tensor(RANK), op=hs.Sum, process_set=sets[0]).item())
hs.shutdown()
hs.init()
note("size after init", hs.size())

# With no elastic.run around it, a death is an error, which the last rank catches.
hs.barrier()
if RANK == 1:
    strike("crashes")
note("errors", [error_of(hs.barrier), error_of(hs.allreduce, torch.ones(1))])
