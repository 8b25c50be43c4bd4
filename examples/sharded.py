"""Train a transformer that FSDP2 shards inside each host, while the hosts vote.

torchrun --nproc-per-node 2 examples/sharded.py [--checkpoint FOLDER]

On several hosts, add torchrun's --nnodes, --node-rank and --master-addr.
"""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import common
import horosign as hs
from language_model import RATES, Transformer, load, loss_of

SAVE_EVERY = 100


def main() -> None:
    parser = common.flags(__doc__, RATES, "signadamw", steps=600, batch_size=8)
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="to save and resume in")
    parser.add_argument("--bf16", action="store_true", help="gather and compute in bfloat16")
    args = common.start(parser)
    train, held_out = load()

    mesh, model = hs.host_mesh(args.device), Transformer().to(args.device)
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.bf16 else None, torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    hs.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hs.DistributedOptimizer(
        common.build(args.optimizer, model, args.lr),
        model.named_parameters(),
        schedule=args.schedule,
        voters="hosts",
    )
    rates = common.schedule(optimizer, args.steps)
    generator = torch.Generator().manual_seed(args.seed)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "rates": rates}
    if args.checkpoint:
        with contextlib.suppress(FileNotFoundError):
            hs.load_checkpoint(args.checkpoint, **state)
            common.say(f"resuming after step {rates.last_epoch}")

    for step in common.progress(args.steps):
        batch = train[common.draw(len(train), args.batch_size, generator)].to(args.device)
        if step < rates.last_epoch:
            continue
        optimizer.zero_grad()
        loss_of(model, batch).backward()  # FSDP2 leaves each rank its shard of the host's mean.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()
        if args.checkpoint and (rates.last_epoch % SAVE_EVERY == 0 or step + 1 == args.steps):
            hs.save_checkpoint(args.checkpoint, **state)
    optimizer.flush()

    # A forward gathers weights, so the ranks of a host must all make as many.
    own = held_out[: len(held_out) // hs.size() * hs.size()][hs.rank() :: hs.size()]
    with torch.no_grad():
        loss = hs.allreduce(loss_of(model, own.to(args.device)).float())
    stats, hosts = hs.comm_stats(), hs.cross_size()
    sent = hs.allreduce(torch.tensor(float(stats.bytes_sent - stats.setup_bytes_sent)), op=hs.Sum)
    if args.comm_info:
        common.say(stats.report(args.batch_size))
    common.say(
        f"held-out loss {loss:.3f} nats per byte; {hs.size()} ranks on {hosts} host(s); "
        f"a host sent {sent / hosts / 1e6:.2f} MB"
    )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
