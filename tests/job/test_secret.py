"""What a secret hides and keeps out, and what a job without one withstands."""

import contextlib
import random
import socket
from pathlib import Path

import pytest
import zmq

from support.namespaces import unused_port

CAPTURE = """
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
tap.settimeout(0.1)
print("up")
with open("capture", "wb") as capture:
    while True:
        try:
            capture.write(tap.recv(1 << 17))
        except TimeoutError:
            if os.path.exists("go"):
                break
"""
TEXTS = [b"a tensor in the clear", b"an object in the clear", b"a name in the clear"]
TELL = f"""
hs.init()
tensor = torch.frombuffer(bytearray({TEXTS[0]} * 100), dtype=torch.uint8)
hs.allgather(tensor, name={TEXTS[2].decode()!r})
print(hs.allgather_object({TEXTS[1]}))
"""


@pytest.mark.parametrize("secret", [None, "open sesame"])
def test_a_capture_of_the_link_holds_plaintext_only_without_a_secret(job, hosts, secret):
    tap = job.start(CAPTURE, hosts[0])
    tap.says("up")
    for rank in job.ranks(TELL, hosts, HOROSIGN_SECRET=secret):
        assert rank.succeeds() == f"{[TEXTS[1]] * 2}\n"
    job.release()
    tap.succeeds()
    captured = (job.folder / "capture").read_bytes()
    assert [text in captured for text in TEXTS] == [secret is None] * 3
    assert (b"CURVE" in captured) == bool(secret)  # So the links were among what it saw.
    assert b"sesame" not in captured


@pytest.mark.parametrize(
    "secrets", [("sesame", "sesame", "sesamE"), ("sesame", None, "sesame"), ("sesame", None, None)]
)
def test_ranks_whose_secrets_differ_all_say_so_and_exchange_nothing(job, secrets):
    ranks = [job.rank(TELL, r, 3, HOROSIGN_SECRET=secret) for r, secret in enumerate(secrets)]
    for rank in ranks:
        assert "the secrets differ" in rank.fails()
        assert rank.out == "" and "sesam" not in rank.err


MISLED = """
from horosign._job import links
real, wrong = links._endpoint, links.Endpoint("127.0.0.1", int(os.environ["PORT"]))
links._endpoint = lambda own, rank, *rest: wrong if rank else real(own, rank, *rest)
hs.init()
"""


def resident_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


@pytest.mark.parametrize("secret", [None, "open sesame"])
def test_strangers_at_a_ranks_port_neither_stop_the_job_nor_grow_it(job, secret):
    source = """
        hs.init()
        for step in range(10**9):
            votes = torch.tensor([step, os.path.exists("go")])
            total, ending = hs.allreduce(votes, op=hs.Sum).tolist()
            assert total == 2 * step
            if step == 100:
                print("up")
            if ending:
                break
            time.sleep(0.002)
    """
    ranks = job.ranks(source, 2, HOROSIGN_SECRET=secret)
    ranks[1].says("up")
    ((_, port),), before = ranks[1].listens_at(), resident_mb(ranks[1])
    with contextlib.ExitStack() as stack:
        _idle, noisy = (
            stack.enter_context(socket.create_connection(("127.0.0.1", port), 10)) for _ in range(2)
        )
        with contextlib.suppress(ConnectionError):
            noisy.sendall(random.Random(0).randbytes(1 << 20))
        context = stack.enter_context(zmq.Context())
        for kind in (zmq.DEALER, zmq.PUSH):
            stranger = stack.enter_context(context.socket(kind))
            stranger.linger = 0
            stranger.connect(f"tcp://127.0.0.1:{port}")
            with contextlib.suppress(zmq.Again):  # Once turned away, it would wait for ever.
                stranger.send(bytes(200 << 20), zmq.DONTWAIT, copy=False)
        # Another job, with the same secret, looks for its rank 1 at that port.
        other = {"MASTER_PORT": unused_port(), "HOROSIGN_SECRET": secret}
        job.rank("hs.init()", 1, 2, **other)
        misled = job.rank(MISLED, 0, 2, PORT=port, HOROSIGN_TIMEOUT_SECONDS=10, **other)
        assert f"cannot reach rank 1 at 127.0.0.1:{port}" in misled.fails()
        assert resident_mb(ranks[1]) < before + 20
        job.release()
        assert [rank.succeeds() for rank in ranks] == ["up\n"] * 2


@pytest.mark.parametrize(
    "secrets",
    [
        (None, None),
        pytest.param(("sesame", None), marks=pytest.mark.long),
        pytest.param(("sesame", "sesame"), marks=pytest.mark.long),
    ],
)
def test_a_job_between_public_addresses_needs_a_secret(job, hosts, secrets):
    ranks = []
    for rank, (host, secret) in enumerate(zip(hosts, secrets, strict=True)):
        label = f"11.0.0.{rank + 1}"  # Inside a namespace that has no way out.
        host.shell(f"ip address add {label}/24 dev eth0")
        ranks.append(
            job.rank(TELL, rank, 2, host, HOROSIGN_INTERFACE=label, HOROSIGN_SECRET=secret)
        )
    for rank in ranks:
        if all(secrets):
            rank.succeeds()
        else:
            assert "public address 11.0.0.1" in rank.fails() and "HOROSIGN_SECRET" in rank.fails()
