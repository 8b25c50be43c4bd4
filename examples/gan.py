"""Train a GAN, with its two optimizers, to draw points from a ring of eight Gaussians.

horosignrun -np 2 python examples/gan.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import common
import horosign as hs

ANGLES = torch.arange(8) * torch.pi / 4
CENTRES, SPREAD = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1), 0.1
NOISE, WIDTH = 8, 128
RATES = {"signadamw": 2e-3, "signum": 1e-3, "signsgd": 1e-3, "adamw": 2e-3}
RATES |= {"signmuon": 2e-3, "muon": 2e-3}
# Each network chases a moving target, which long momentum overshoots.
OPTIONS: dict[str, dict[str, object]] = {
    "signadamw": {"betas": (0.5, 0.99)},
    "signum": {"momentum": 0.5},
    "signsgd": {},
    "adamw": {"betas": (0.5, 0.99)},
    "signmuon": {"momentum": 0.5, "betas": (0.5, 0.99)},
    "muon": {"momentum": 0.5, "betas": (0.5, 0.99)},
}


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, outputs),
    )


def main() -> None:
    args = common.start(common.flags(__doc__, RATES, "signadamw", steps=1500, batch_size=128))
    generator, critic = network(NOISE, 2).to(args.device), network(2, 1).to(args.device)
    # Every rank wraps the two in the same order.
    generator_optimizer, critic_optimizer = optimizers = [
        common.distribute(model, args.optimizer, args.lr, args.schedule, **OPTIONS[args.optimizer])
        for model in (generator, critic)
    ]
    schedules = [common.schedule(optimizer, args.steps) for optimizer in optimizers]

    torch.manual_seed(args.seed * hs.size() + hs.rank())  # Each rank draws its own points.
    for _ in common.progress(args.steps):
        real = CENTRES[torch.randint(8, (args.batch_size,))]
        real = (real + SPREAD * torch.randn_like(real)).to(args.device)
        fake = generator(torch.randn(args.batch_size, NOISE, device=args.device))

        critic_optimizer.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        # This backward fills the critic's gradients too. no_sync() saves sending them.
        with critic_optimizer.no_sync():
            F.softplus(-critic(fake)).mean().backward()
        generator_optimizer.step()
        for schedule in schedules:
            schedule.step()
    for optimizer in optimizers:
        optimizer.flush()

    points = generator(torch.randn(4000, NOISE, device=args.device)).detach().cpu()
    shares = (torch.cdist(points, CENTRES) < 3 * SPREAD).float().mean(dim=0)
    result = f"{(shares > 0.02).sum()} of 8 modes found, {shares.sum():.0%} of points on one"
    common.finish(args, nn.ModuleList([generator, critic]), result)


if __name__ == "__main__":
    main()
